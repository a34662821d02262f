"""Steps that run before and after a policy."""
