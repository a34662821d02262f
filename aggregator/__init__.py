"""Turns the workers' fragments into train batches, and carries weights back."""
