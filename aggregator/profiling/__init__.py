"""Where a stream's time goes: the profile with its advice, the trace, and the live line of progress."""
