"""Makes envs, and puts each kind of env behind the interface that a collector steps."""
