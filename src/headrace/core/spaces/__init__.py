"""Gives what envs and policies return the form of its Gymnasium space."""
