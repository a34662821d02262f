"""From paths to batches: finding files, unpacking them, gathering episodes and shuffling."""
