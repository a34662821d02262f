"""What concerns a process as a whole: signals, seeds, pickling, and the lifetime of what it starts."""
