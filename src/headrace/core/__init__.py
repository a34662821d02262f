"""Batches, their codec, the protocols and the errors. Nothing here imports Ray."""
