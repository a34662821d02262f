"""Fakes and checks for your own tests."""

from headrace.testing.checks import check_policy, check_worker
from headrace.testing.counting import CountingEnv, CountingPolicy

__all__ = ["CountingEnv", "CountingPolicy", "check_policy", "check_worker"]
