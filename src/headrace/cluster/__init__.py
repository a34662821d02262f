"""Headrace's dealings with Ray: starting or joining it, watching it, and starting, calling and restarting actors."""
