"""Hosts and adapts the workers that users write themselves."""
