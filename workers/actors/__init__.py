"""What runs in the Ray actors of a WorkerSet, and how their arguments reach them."""
