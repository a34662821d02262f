"""The batches that users get, their columns and their views."""
