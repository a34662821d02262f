"""One module for each library. Each runs in that library's own environment; see `comparison.serve`."""
