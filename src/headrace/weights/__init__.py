"""Snapshots of the weights, and the channels on which they travel."""
