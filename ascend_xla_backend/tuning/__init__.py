"""Searches a kernel's schedules on the timing model, and keeps the winners."""
