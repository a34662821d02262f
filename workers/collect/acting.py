"""How a collector is to act, and what it asks of a policy's answer."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import RESERVED, WEIGHTS_VERSION
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.values import Space
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.numpy.random_policy import RandomPolicy
from headrace.workers.collect.interfaces import ActingMode

Act = Callable[..., tuple[Nest, Nest, Mapping[str, Nest]]]


class ServedExtras(dict[str, Nest]):
    """An inference server's answer. Its `weights_version` comes from the server, not from the policy."""


def acting(caller: PolicyCaller, mode: ActingMode, action_space: Space, seed: Callable[[], int]) -> Act:
    """The function that gives a collector its actions.

    With random actions the policy still runs, so that its state moves on and the batch has the same columns.
    """
    if not mode.random_actions:
        return caller.act
    connectors = connectors_of(caller.policy)
    space = connectors.action_space if connectors else action_space
    uniform = RandomPolicy(space, space, {"seed": seed()})

    def act(
        obs: Nest, state: Nest, explore: bool, action_mask: Nest, timestep: int, info: Nest
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        _, state, extras = caller.act(
            obs, state, explore=explore, action_mask=action_mask, timestep=timestep, info=info
        )
        actions, _, logp = uniform.compute_actions(obs, (), action_mask=action_mask)
        return actions, state, _with_logp(extras, logp) if "action_logp" in extras else extras

    return act


def _with_logp(extras: Mapping[str, Nest], logp: Mapping[str, Nest]) -> Mapping[str, Nest]:
    return ServedExtras(extras | dict(logp)) if isinstance(extras, ServedExtras) else {**extras, **logp}


def check_extras(extras: object, optional: Collection[str] = (), earlier: Collection[str] | None = None) -> None:
    """`optional` names those of the optional columns that are in use, and `earlier` the extras of the last answer."""
    if not isinstance(extras, Mapping):
        raise BatchError(f"A policy's extras must be a dict of arrays, not {type(extras).__name__}.")
    ours = RESERVED.union(optional) if optional else RESERVED
    taken = ours.intersection(extras)
    if isinstance(extras, ServedExtras):
        taken -= {WEIGHTS_VERSION}
    if taken:
        raise BatchError(f"The policy's extras hold {sorted(taken)}, but those name Headrace's columns. Rename them.")
    if earlier is not None and extras.keys() != set(earlier):
        raise BatchError(f"The policy's extras changed from {sorted(earlier)} to {sorted(extras)}.")


def check_rows(name: str, value: Nest, rows: int) -> list[Array]:
    leaves = [np.asarray(leaf) for leaf in nest.leaves(value)]
    for leaf in leaves:
        if leaf.shape[:1] != (rows,) or leaf.dtype == object:
            raise BatchError(
                f"{name!r} is {leaf.dtype}{list(leaf.shape)}, but must be an array of numbers with one row for each "
                f"of the {rows} envs."
            )
    return leaves
