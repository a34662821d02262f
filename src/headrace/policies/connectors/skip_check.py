"""Keeps a shipped policy from acting on observations that have not been through its connectors."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.spaces.values import Space, leaf_spaces

if TYPE_CHECKING:
    from headrace.policies.connectors.chain import Connectors

running: "ContextVar[Connectors | None]" = ContextVar("headrace_running_connectors", default=None)
"""While Headrace calls a policy, the connectors that it runs around that call."""

_last_output: Nest = None


def note_output(obs: Nest) -> None:
    """Notes what connectors have just returned, so that a user who ran them by hand may pass it to the policy."""
    global _last_output
    _last_output = obs


def refuse_skipping(policy: object, connectors: "Connectors", obs: Nest) -> None:
    """Raises unless `obs` is known to be what the policy's `connectors` give."""
    around = running.get()
    if around is connectors or obs is _last_output:
        return
    if around is not None and _kinds(around) == _kinds(connectors):  # A wrapper has run its copy of these connectors.
        return
    if _has_form_of(connectors.observation_space, obs) and not _has_form_of(connectors.env_spaces[0], obs):
        return
    raise OptionError(
        f"{type(policy).__name__}.compute_actions() would skip the policy's connectors, {_kinds(connectors)}. For an "
        "env's observations, call headrace.compute_batch_actions(policy, obs) or headrace.local_policy_inference. For "
        "those that have been through the connectors, as a batch's have, pass preprocessed=True. A policy that wraps "
        "this one must have its `connectors` as an attribute."
    )


def _kinds(connectors: "Connectors") -> list[str]:
    return [type(connector).__name__ for connector in connectors.listed]


def _has_form_of(space: Space, obs: Nest) -> bool:
    """Whether the rows of `obs` have the shapes of the space's parts."""
    wanted = sorted(part.shape or () for part in leaf_spaces(space, "obs").values())
    leaves = [obs] if isinstance(obs, list) else nest.leaves(obs)
    return wanted == sorted(tuple(np.shape(leaf)[1:]) for leaf in leaves)
