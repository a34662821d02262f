"""Steps environments with policies."""
