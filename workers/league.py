"""The policies of a worker or of the learner, and which agent plays which."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.protocols import DEFAULT_POLICY_ID
from headrace.workers import building
from headrace.workers.building import Stored
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import EnvInfo
from headrace.workers.policies.factory import validate_policy_id
from headrace.workers.policies.policy_map import PolicyMap
from headrace.workers.policies.spec import PolicySpec
from headrace.workers.policies.strategy import StrategySpec


def _takes_episode(mapping_fn: Callable[..., Any]) -> bool:
    try:
        second = inspect.signature(mapping_fn).bind(None, None)
    except (TypeError, ValueError):
        return False
    # `lambda agent, league=league` binds a default, and `dict.get` would take the episode for one.
    last = second.signature.parameters[list(second.arguments)[-1]]
    return last.default is inspect.Parameter.empty or "episode" in last.name or "eps" in last.name


class League:
    """Frozen policies come and go through a PolicyMap. Those in `trained` stay in memory.

    With `adopt`, as on the learner's side, a trained policy given as an instance is that very instance.
    """

    def __init__(self, config: WorkerConfig, info: EnvInfo, worker_index: int, seed: int, adopt: bool = False) -> None:
        self.policies = PolicyMap(worker_index, capacity=config.policy_map_capacity, seed=seed)
        self.trained: dict[str, Any] = {}
        self.specs: dict[str, PolicySpec] = {}
        self.random = np.random.default_rng(seed)
        self._config, self._info, self._adopt = config, info, adopt
        self._cleanup = ExitStack()
        self._cleanup.callback(self.policies.close)
        self.set_mapping(config.policy_mapping_fn)
        given = {DEFAULT_POLICY_ID: config.policy} if config.policies is None else config.policies
        to_train = given if config.policies_to_train is None else config.policies_to_train
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if unknown := [policy_id for policy_id in to_train if policy_id not in given]:
                raise OptionError(f"policies_to_train names {unknown}, which policies does not hold.")
            for policy_id in given:
                if adopt and policy_id in to_train and isinstance(given, PolicyMap):
                    self._cleanup.enter_context(given.pinned(policy_id))
                self.add(policy_id, given[policy_id] if isinstance(given, Mapping) else None, policy_id in to_train)
            on_failure.pop_all()

    def set_mapping(self, mapping_fn: Callable[..., Any] | None) -> None:
        self.mapping_fn = mapping_fn
        self._wants_episode = mapping_fn is not None and _takes_episode(mapping_fn)

    def _mapped(self, agent: Any, eps_id: int) -> Any:
        if self.mapping_fn is not None:
            return self.mapping_fn(agent, eps_id) if self._wants_episode else self.mapping_fn(agent)
        return next(iter(self.specs)) if len(self.specs) == 1 else agent

    def choose(self, agent: Any, eps_id: int) -> str:
        """The policy that `agent` plays in this episode."""
        chosen = self._mapped(agent, eps_id)
        policy_id: str = chosen.sample(self.random) if isinstance(chosen, StrategySpec) else chosen
        if not isinstance(policy_id, str) or policy_id not in self.specs:
            how = "policy_mapping_fn gives" if self.mapping_fn else "Without a policy_mapping_fn,"
            raise OptionError(f"{how} agent {agent!r} the policy {policy_id!r}, but there are only {list(self.specs)}.")
        return policy_id

    def check_mapping(self) -> None:
        for agent in self._info.spaces:
            self.choose(agent, 0)

    def _spaces(self, policy_id: str) -> tuple[Any, Any] | None:
        first, *others = self._info.spaces.values()
        if all(spaces == first for spaces in others):
            return first
        for agent, spaces in self._info.spaces.items():
            chosen = self._mapped(agent, 0) if self.mapping_fn else agent
            if policy_id in (chosen.policy_ids if isinstance(chosen, StrategySpec) else [chosen]):
                return spaces
        return None

    def add(self, policy_id: str, given: Any, train: bool) -> None:
        validate_policy_id(policy_id)
        if policy_id in self.specs:
            raise OptionError(f"There is a policy {policy_id!r} already.")
        if isinstance(given, Stored):
            self.policies.add_from_state(policy_id, *given)
            spec = given.spec
        elif building.is_instance(given):
            known = [self.specs[key] for key, policy in self.trained.items() if policy is given]
            spaces = self._spaces(policy_id) or next(iter(self._info.spaces.values()))
            spec = known[0] if known else building.rebuilding_spec(given, spaces)
            if train and self._adopt:
                self.trained[policy_id] = given
            else:
                self.policies.add_from_state(policy_id, *building.store(given, spec))
        else:
            default = None if building.is_instance(self._config.policy) else self._config.policy
            spec = building.spec_for(given or default, self._config.policy_config, self._spaces(policy_id))
            self.policies.create_policy(
                policy_id, spec.policy_class, spec.observation_space, spec.action_space, spec.config
            )
        self.specs[policy_id] = spec
        if train and policy_id not in self.trained:
            self.trained[policy_id] = self.policies.pin(policy_id)

    def policy(self, policy_id: str) -> Any:
        if policy_id not in self.specs:
            raise OptionError(f"There is no policy {policy_id!r}, only {list(self.specs)}.")
        return self.trained[policy_id] if policy_id in self.trained else self.policies[policy_id]

    def close(self) -> None:
        self._cleanup.close()
