"""Collects from Gymnasium's vector envs."""
