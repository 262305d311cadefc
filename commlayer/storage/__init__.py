"""What the two kinds of checkpoint share: a folder that changes in one step, and plain data without pickle."""
