"""The learner's side of a WorkerSet: the policies whose weights are broadcast."""

import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from threading import Thread
from typing import Any

from headrace.core.errors import HeadraceError, OptionError, WorkerError
from headrace.core.interfaces import DEFAULT_POLICY_ID
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.building import PackedPolicy
from headrace.policies.calling import close_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import PolicySpec
from headrace.workers import envs
from headrace.workers.config import WorkerConfig
from headrace.workers.identity import Identity
from headrace.workers.multi_agent.league import League
from headrace.workers.rollout_worker import RolloutWorker

_EMPTY_LEAGUE: dict[str, Any] = {"policy": None, "policies": {}, "policies_to_train": None, "policy_mapping_fn": None}


def probe(config: WorkerConfig, timeout_s: float | None) -> envs.EnvInfo:
    """Makes one env to learn its spaces, so that a bad one is refused before Ray starts."""
    answer: Future[envs.EnvInfo] = Future()

    def look() -> None:
        try:
            made = envs.make(config.env, config.num_envs, just_one=True)
            info = envs.describe(made)
            envs.close(made)
            answer.set_result(replace(info, num_envs=config.num_envs or info.num_envs))
        except Exception as error:
            answer.set_exception(error)

    if timeout_s is None or not callable(config.env):
        look()
    else:  # The user's constructor may never return.
        thread = Thread(target=look, name="headrace-probe", daemon=True)
        thread.start()
        thread.join(timeout_s)
    if not answer.done():
        raise WorkerError(f"The local worker's env was not made in {timeout_s:g} s (worker_start_timeout_s).")
    if (error := answer.exception()) and not isinstance(error, HeadraceError):
        story = "".join(traceback.format_exception(error))
        raise WorkerError(f"The local worker could not make its env:\n{story}") from error
    return answer.result()


class LocalWorker:
    """Holds the caller's own policies. It steps no env, unless `sample()` is called to evaluate them."""

    def __init__(self, config: WorkerConfig, info: envs.EnvInfo, weights_fn: Callable[[], Nest] | None) -> None:
        config.check_against(info)
        self._config = config
        self._spaces = next(iter(info.spaces.values()))
        self._weights_fn = weights_fn
        self._central: Any = None
        self._evaluator: RolloutWorker | None = None
        self._league: League | None = None
        seed = Identity(config.seed, 0).next_seed()
        with ExitStack() as cleanup:
            if info.multi_agent:
                self._league = League(config, info, 0, seed, adopt=True)
                cleanup.callback(self._league.close)
                self._league.check(self._league.casting)
                self._trained = self._league.trained
            elif building.is_instance(config.policy):
                if config.policy_config:
                    raise OptionError("policy_config is for a policy class or factory, but policy is an instance.")
                self._trained = {DEFAULT_POLICY_ID: config.policy}
            else:
                spec = building.spec_for(config.policy, config.policy_config, self._spaces)
                self._trained = {DEFAULT_POLICY_ID: building.create(DEFAULT_POLICY_ID, spec, 0, seed)}
                cleanup.callback(close_policy, self.policy)
            self._cleanup = cleanup.pop_all()

    @property
    def policy(self) -> Any:
        """The policy of a single-agent env: the instance that was given, or the one made from the class."""
        return self._trained.get(DEFAULT_POLICY_ID)

    @property
    def policy_ids(self) -> list[str]:
        return list(self._league.specs if self._league else self._trained)

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        """A frozen one may have to be read from disk, and changing it changes no worker's copy."""
        return self._league.policy(policy_id) if self._league else self.policy

    def get_weights(self) -> Nest:
        """The policy's weights; for a multi-agent env, those of each trained policy by its id."""
        if self._weights_fn:
            return self._weights_fn()
        weights = {policy_id: policy.get_weights() for policy_id, policy in self._trained.items()}
        return weights if self._league else weights[DEFAULT_POLICY_ID]

    def set_weights(self, weights: Nest) -> None:
        for policy_id, own in (weights if self._league else {DEFAULT_POLICY_ID: weights}).items():
            self.get_policy(policy_id).set_weights(own)

    def sample(self, **options: Any) -> Any:
        """`RolloutWorker.sample` in this process, on the current weights. Nothing of it reaches the stream."""
        if self._evaluator is None:
            self._evaluator = self._cleanup.enter_context(RolloutWorker(**self._worker_options()))
        if self._league and self._evaluator._league:
            for addition in self._additions(skip=self._evaluator._league.specs):
                self._evaluator._add_policy(*addition)
            self._evaluator._update_league(self._league.casting.mapping_fn)
        self._evaluator._load(self._parts(self.get_weights()), 0)
        return self._evaluator.sample(**options)

    def close(self) -> None:
        self._cleanup.close()

    def _worker_options(self) -> dict[str, Any]:
        """RolloutWorker's arguments. A league's policies follow one by one, from `_additions`, then its mapping."""
        options = dict(vars(self._config))
        return options | _EMPTY_LEAGUE if self._league else options

    def _spec(self, policy_id: str) -> PolicySpec:
        return self._league.specs[policy_id] if self._league else building.rebuilding_spec(self.policy, self._spaces)

    def _additions(
        self, skip: Container[str] = (), stand_in: Callable[[str], PackedPolicy] | None = None
    ) -> Iterator[tuple[str, PackedPolicy, bool]]:
        """The arguments of `RolloutWorker._add_policy` for each of a league's policies."""
        if self._league:
            for policy_id in [policy_id for policy_id in self._league.specs if policy_id not in skip]:
                yield policy_id, (stand_in or self._league.stored)(policy_id), policy_id in self._trained

    def _parts(self, weights: Nest) -> dict[Any, Nest]:
        """The weights, and the connectors' statistics, as `RolloutWorker._load` takes them."""
        parts = {("weights", key): value for key, value in weights.items()} if self._league else {None: weights}
        return parts | {("connectors", key): state for key, state in self._connector_states().items()}

    def _connector_states(self) -> dict[str, Nest]:
        return {key: found.get_state() for key, policy in self._trained.items() if (found := connectors_of(policy))}

    def _publish(self, version: int) -> dict[Any, Nest]:
        weights = self.get_weights()
        if self._central is None:
            return self._parts(weights)
        states = self._connector_states()
        self._central.publish(weights if self._league else {DEFAULT_POLICY_ID: weights}, states, version)
        return {("connectors", key): state for key, state in states.items()}

    def _merge_connector_updates(self, updates: Iterable[Mapping[str, Nest]]) -> None:
        for by_policy in updates:
            for policy_id, update in by_policy.items():
                self.get_policy(policy_id).connectors.merge_updates(update)
