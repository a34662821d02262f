"""The part of an aggregator that runs inside a worker's process."""
