"""Collects from PettingZoo's envs, with a policy for each agent."""
