"""RolloutWorker: steps environments with a policy, and returns fragments."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from headrace.core.checks import flag, refuse_unknown, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Notes
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.calling import close_policy, seed_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.workers import envs
from headrace.workers.acting import Mode
from headrace.workers.config import WorkerConfig
from headrace.workers.evaluation import whole_episodes
from headrace.workers.identity import Identity
from headrace.workers.multi_agent.collector import MultiAgentCollector
from headrace.workers.multi_agent.league import League
from headrace.workers.vector.collector import Collector


class RolloutWorker(Closing):
    """A plain class: it works in this process, or as a Ray actor.

    `env` is a Gymnasium id or a callable that returns an Env, a VectorEnv or a PettingZoo env. `policy` is an
    instance, of which the worker takes a copy, or a class or factory. `num_envs` is 1, or a VectorEnv's own size.
    `recorder` is a callable that takes `worker_index=` and returns a Recorder.
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        num_envs: int | None = None,
        rollout_fragment_length: int = 50,
        seed: int | None = None,
        *,
        policy_config: Mapping[str, Any] | None = None,
        policies: Any = None,
        policy_mapping_fn: Callable[..., Any] | None = None,
        policies_to_train: Collection[str] | None = None,
        policy_map_capacity: int = 10,
        worker_index: int = 0,
        recorder: Callable[..., Any] | None = None,
        **unknown: Any,
    ) -> None:
        given = locals()
        refuse_unknown("RolloutWorker", unknown, list(given))
        config = WorkerConfig(**{name: given[name] for name in WorkerConfig.__dataclass_fields__})
        self.rollout_fragment_length = config.rollout_fragment_length
        self.weights_version = 0
        self._identity = Identity(config.seed, whole_number("worker_index", worker_index, 0))
        self._mode = Mode()
        self._closed = False
        self._failed_addition: Exception | None = None
        self._played: Collection[str] = ()
        self._league: League | None = None
        self._collector: Any
        with ExitStack() as cleanup:
            made = envs.make(config.env, config.num_envs)
            cleanup.callback(envs.close, made)
            info = envs.describe(made)
            config.check_against(info)
            self.num_envs = info.num_envs
            if isinstance(made, list):
                self._league = League(config, info, worker_index, self._identity.next_seed())
                cleanup.callback(self._league.close)
                self._trained = self._league.trained
                self._collector = MultiAgentCollector(made, self._league, self._identity)
            else:
                self._trained = {DEFAULT_POLICY_ID: self._own_policy(config, info, worker_index)}
                cleanup.callback(close_policy, self.policy)
                self._collector = Collector(made, self.policy, self._identity)
            self._recorder = recorder and cleanup.enter_context(recorder(worker_index=worker_index))
            self._cleanup = cleanup.pop_all()

    def _own_policy(self, config: WorkerConfig, info: envs.EnvInfo, worker_index: int) -> Any:
        if building.is_instance(config.policy):
            return building.copy(config.policy, self._identity.next_seed())
        spec = building.spec_for(config.policy, config.policy_config, info.spaces[None])
        return building.create(DEFAULT_POLICY_ID, spec, worker_index, self._identity.next_seed())

    @property
    def policy(self) -> Any:
        """The worker's own copy of a single-agent env's policy."""
        return self._trained.get(DEFAULT_POLICY_ID)

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        return self._league.policy(policy_id) if self._league else self.policy

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool = True,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> Any:
        """Returns a fragment: a SampleBatch of whole unrolls, or a MultiAgentBatch.

        `num_timesteps` asks for at least that many steps, shared among the envs. `num_episodes` asks for exactly
        that many whole episodes, as a flat batch; each env plays its share, so short episodes are not favoured.
        `explore=False` also freezes the connectors. `force_reset` gives up the episodes under way.
        """
        if self._closed:
            raise ClosedError("This worker is closed.")
        if num_timesteps is not None and num_episodes is not None:
            raise OptionError("Give num_timesteps or num_episodes, not both.")
        steps = None if num_timesteps is None else whole_number("num_timesteps", num_timesteps)
        episodes = None if num_episodes is None else whole_number("num_episodes", num_episodes)
        mode = Mode(flag("explore", explore), flag("random_actions", random_actions))
        # Rows left over from another way of acting must not turn up in this batch.
        if flag("force_reset", force_reset) or episodes or (mode != self._mode and self._collector.holds_rows):
            self._collector.abandon()
        self._mode = mode
        try:
            if episodes:
                batch = self._sample_episodes(episodes)
            else:
                length = self.rollout_fragment_length
                if steps and not self._league:
                    length = -(-steps // self.num_envs)
                batch = self._collector.collect(length, mode, self.weights_version, steps)
        except BaseException:
            self._collector.abandon()  # Half a step may have been taken.
            raise
        if self._league:
            self._played = list(batch)
        if self._recorder:
            self._recorder.write(batch)
        return batch

    def _sample_episodes(self, count: int) -> Any:
        wanted = range(self._identity.next_episode_id, self._identity.next_episode_id + count)
        fragments = []
        while not all(map(self._collector.is_over, wanted[-self.num_envs :])):
            fragments.append(self._collector.collect(self.rollout_fragment_length, self._mode, self.weights_version))
        self._collector.abandon()
        return whole_episodes(fragments, wanted)

    def get_weights(self) -> Nest:
        """The policy's weights; for a multi-agent env, those of each trained policy by its id."""
        weights = {policy_id: policy.get_weights() for policy_id, policy in self._trained.items()}
        return weights if self._league else weights[DEFAULT_POLICY_ID]

    def set_weights(self, weights: Nest, version: int | None = None) -> None:
        """Takes what `get_weights` gives. Rows from now on are stamped with `version`, if there is one."""
        for policy_id, own in (weights if self._league else {DEFAULT_POLICY_ID: weights}).items():
            self.get_policy(policy_id).set_weights(own)
        if version is not None:
            self.weights_version = whole_number("version", version, 0)

    def close(self) -> None:
        self._closed = True
        self._cleanup.close()

    def _add_policy(self, policy_id: str, stored: Any, train: bool) -> None:
        if self._league is None:
            raise OptionError("Policies can be added only to a multi-agent worker.")
        try:
            self._league.add(policy_id, stored, train)
        except Exception as error:
            self._failed_addition = error  # Nobody waits for the calls that equip a new worker.
            raise

    def _update_league(self, mapping_fn: Callable[..., Any] | None, addition: tuple[Any, ...] | None = None) -> None:
        if addition:
            self._add_policy(*addition)
        if self._league:
            self._league.set_mapping(mapping_fn)

    def _begin(self, run: int) -> None:
        if self._failed_addition:
            raise self._failed_addition
        self._collector.abandon()
        if run != self._identity.run:
            self._identity.begin(run)
            for policy in self._trained.values():
                seed_policy(policy, self._identity.next_seed())
            if self._league:
                self._league.random = np.random.default_rng(self._identity.next_seed())

    def _load(self, parts: Mapping[Any, Nest], version: int) -> None:
        for key, value in parts.items():
            if key is None:
                self.set_weights(value)
            elif key[0] == "weights":
                self.get_policy(key[1]).set_weights(value)
            else:
                self.get_policy(key[1]).connectors.set_state(value)
        self.weights_version = version

    def _serve(self) -> bytes:
        answer: bytes = vars(self)["_headrace_session"].serve().dumps()
        return answer

    def _notes(self) -> Notes:
        pipelines = {policy_id: connectors_of(policy) for policy_id, policy in self._trained.items()}
        return Notes(
            self._collector.episodes if self._league else (),
            [policy_id for policy_id in self._played if policy_id not in self._trained],
            {policy_id: pipeline.drain_updates() for policy_id, pipeline in pipelines.items() if pipeline},
            self._recorder.buffer_size if self._recorder else 0,
        )
