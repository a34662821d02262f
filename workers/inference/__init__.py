"""Central inference: one server computes the actions of many workers."""
