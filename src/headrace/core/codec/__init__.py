"""Batches, reports and weights as bytes."""
