"""The parts of scripts/benchmarks/compare.py."""
