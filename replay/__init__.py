"""Replay within a stream: a ring keeps fragments, and a mixer puts them back among the fresh ones."""
