"""The embedded Ray, and starting and restarting actors."""
