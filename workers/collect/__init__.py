"""In a worker: turns the steps of envs into fragments."""
