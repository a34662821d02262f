"""Where fragments come from: this process, Ray actors, or a tree of aggregation actors."""
