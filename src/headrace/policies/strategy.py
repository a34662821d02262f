"""StrategySpec: a probability over a population of policies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.core.checks import flag, real_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.building import create
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import PolicySpec, merge_configs


@dataclass
class StrategySpec:
    """A mix of policies, from which one is drawn for each episode of an agent that is mapped to it.

    Args:
        id: Its name, under the rules for a policy's id.
        policy_ids: The members, none of them twice.
        probabilities: One for each member, adding up to 1. None is uniform, and stays so as members are added.
        policy_spec: What `gen_policy` builds.
        shared: If True, all the agents of an episode that are mapped to a strategy of this `id` play one draw.
            Otherwise each draws for itself.
    """

    id: str
    policy_ids: Sequence[str]
    probabilities: Sequence[float] | None = None
    policy_spec: PolicySpec | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        validate_policy_id(self.id)
        flag("shared", self.shared)
        if isinstance(self.policy_ids, str) or not isinstance(self.policy_ids, Iterable):
            raise OptionTypeError(f"policy_ids must be a list of ids, not {self.policy_ids!r}.")
        if not isinstance(self.policy_spec, PolicySpec | None):
            raise OptionTypeError(f"policy_spec must be a PolicySpec or None, not {self.policy_spec!r}.")
        self.policy_ids = list(self.policy_ids)
        for policy_id in self.policy_ids:
            validate_policy_id(policy_id)
        if len(set(self.policy_ids)) != len(self.policy_ids):
            raise OptionError(f"policy_ids names a policy twice: {self.policy_ids}.")
        self.set_probabilities(self.probabilities)

    def set_probabilities(self, probabilities: Iterable[float] | None) -> None:
        """Takes one for each of `policy_ids`, in their order, adding up to 1, or None for uniform."""
        if probabilities is None:
            self.probabilities = None
            return
        if not isinstance(probabilities, Iterable):
            raise OptionTypeError(f"probabilities must be a list of numbers, not {probabilities!r}.")
        given = [real_number("Each of probabilities", share, allow_zero=True) for share in probabilities]
        if len(given) != len(self.policy_ids):
            raise OptionError(f"There are {len(given)} probabilities for {len(self.policy_ids)} policy_ids.")
        if given and not math.isclose(sum(given), 1, abs_tol=1e-5):
            raise OptionError(f"probabilities must add up to 1, not {sum(given)}.")
        self.probabilities = given

    def add(self, policy_id: str, probability: float | None = None) -> None:
        """Adds a member, by default with 1/n of the new n. The others keep their ratios and share the rest."""
        validate_policy_id(policy_id)
        if policy_id in self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} already holds policy {policy_id!r}.")
        size, shares = len(self.policy_ids), self.probabilities
        if probability is not None or shares is not None:
            new = 1 / (size + 1) if probability is None else real_number("probability", probability, allow_zero=True)
            if new > 1 or (not size and new != 1):
                raise OptionError(f"probability must be at most 1, and 1 for the first member, not {probability}.")
            shares = [*(share * (1 - new) for share in shares or [1 / max(size, 1)] * size), new]
        self.policy_ids, self.probabilities = [*self.policy_ids, policy_id], shares

    def remove(self, policy_id: str) -> None:
        """Takes a member out. The others keep their ratios, or are uniform if none of them had any chance."""
        if policy_id not in self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} holds no policy {policy_id!r}.")
        pairs = zip(self.policy_ids, self.probabilities or (), strict=False)
        shares = [share for member, share in pairs if member != policy_id]
        self.policy_ids = [member for member in self.policy_ids if member != policy_id]
        self.probabilities = [share / total for share in shares] if (total := sum(shares)) else None

    def sample(self, rng: np.random.Generator | None = None) -> str:
        """Draws a member's id, with `rng` or else from fresh entropy. Without members that is an `OptionError`."""
        if not self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} has no members to draw from. add() one first.")
        shares = None if self.probabilities is None else np.divide(self.probabilities, sum(self.probabilities))
        return self.policy_ids[np.random.default_rng(rng).choice(len(self.policy_ids), p=shares)]

    def gen_policy(self, device: object = None) -> Any:
        """A new, untrained policy from `policy_spec`, with `config["device"]` set. Give it a member's weights."""
        spec = self.policy_spec
        if spec is None or spec.policy_class is None:
            raise OptionError(f"Strategy {self.id!r} needs a policy_spec with a policy_class to make a policy.")
        config = merge_configs(spec.config, None if device is None else {"device": device})
        return create(self.id, replace(spec, config=config))
