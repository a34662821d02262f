"""The layout in which a row is a whole episode."""
