"""JSON Lines files: building, checking and reading them."""
