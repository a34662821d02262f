"""Fakes and checks for your own tests."""

from headrace.testing.checks import check_policy, check_worker
from headrace.testing.counting import CountingEnv, CountingPolicy
from headrace.testing.env_check import check_env

__all__ = ["CountingEnv", "CountingPolicy", "check_env", "check_policy", "check_worker"]
