"""How a collector is to act, for one call of `sample`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.core.nest import Nest
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.random_policy import RandomPolicy

Act = Callable[..., tuple[Nest, Nest, Mapping[str, Nest]]]


@dataclass(frozen=True)
class Mode:
    explore: bool = True
    random_actions: bool = False


def acting(caller: PolicyCaller, mode: Mode, action_space: Any, seed: Callable[[], int]) -> Act:
    """With random actions the policy still runs, so that its state moves on and the batch has the same columns."""
    if not mode.random_actions:
        return caller.act
    connectors = connectors_of(caller.policy)
    space = connectors.action_space if connectors else action_space
    uniform = RandomPolicy(space, space, {"seed": seed()})

    def act(obs: Nest, state: Nest, **options: Any) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        _, state, extras = caller.act(obs, state, **options)
        actions, _, odds = uniform.compute_actions(obs, (), action_mask=options["action_mask"])
        return actions, state, {**extras, **odds} if "action_logp" in extras else extras

    return act
