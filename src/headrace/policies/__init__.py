"""Policies: the shipped ones, how they are built, and how they are stored."""
