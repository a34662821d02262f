"""Saves a stream's state to a file, and resumes from one."""
