"""Keeps fragments and mixes them back in."""
