"""The policies of a multi-agent env, and which agent plays which."""
