"""Monitoring of calls: counters, the flight recorder, the watchdog and its reports, and the exit status."""
