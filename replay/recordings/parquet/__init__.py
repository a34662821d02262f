"""Parquet files: building, checking and reading them."""
