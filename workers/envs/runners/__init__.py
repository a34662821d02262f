"""Runs each of a worker's envs on a thread or in a process of its own."""
