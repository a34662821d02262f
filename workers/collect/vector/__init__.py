"""The collector for envs that step together."""
