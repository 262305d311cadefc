"""What the two kinds of checkpoint share: an atomically replaced folder, row copies, and steps that fail together."""
