"""The interface through which `fill_replay` turns recorded steps into what a policy sees and chooses."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from headrace.core.nest import Nest

OBS = ("obs", "new_obs")
ENV_OBS = ("env_obs", "new_env_obs")
"""A recording's columns for the observation and its successor, before any connector."""
MAPPED = "to_rows"
"""In a recording's header: true if the user's function made the rows, so that `obs` may be anything."""


class Conversion(NamedTuple):
    """What is to be done with the steps of one file or batch."""

    obs_columns: tuple[str, str] = OBS
    """Where the observation and its successor are taken from."""
    env_obs: Nest = None
    """One row like the env's observations, if those columns must still pass through `StepConverter.observe`."""
    convert_actions: Callable[[Mapping[str, Nest]], dict[str, Nest]] | None = None
    """From the recorded columns to those that are different for the policy: `actions`, and `action_logp` with them."""


class StepConverter(Protocol):
    def conversion(self, header: Mapping[str, Any], columns: Collection[str]) -> Conversion:
        """`header` has the optional members of a file's header. Raises if the right values cannot be had."""

    def observe(self, episode: Mapping[str, Nest]) -> tuple[Nest, Nest]:
        """The policy's `obs` and `new_obs`, for consecutive steps that have the env's under those names."""
