"""Policies on disk: checkpoints, and the PolicyMap that swaps them in and out."""
