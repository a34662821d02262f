"""RolloutWorker: steps environments with a policy, and returns fragments."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, Unpack, cast, overload

from gymnasium.vector import VectorEnv

from headrace.cluster.sigterm import FlushOnSigterm
from headrace.core import limits
from headrace.core.batch.episodes import NO_EPISODES, Episodes
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, refuse_unknown, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError
from headrace.core.interfaces import (
    ALL_WEIGHTS,
    DEFAULT_POLICY_ID,
    NO_LEAGUE,
    Allowance,
    Batch,
    BatchT,
    BatchWriter,
    LeagueFacts,
    PartKey,
    Produced,
    Producer,
    ProducerOwner,
    StreamWriter,
    UnderWay,
)
from headrace.core.nest import Nest
from headrace.core.process.context import entered
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.stages import RECORDING, running_clock
from headrace.core.report import Outage
from headrace.core.spaces.infos import MissingKeys
from headrace.policies.description import describe_policy
from headrace.policies.spec import PolicyLike
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.env_obs import with_env_obs
from headrace.workers.collect.interfaces import ActingMode, Collected, Collector, Order
from headrace.workers.collect.postprocessing import postprocessed
from headrace.workers.collect.slots.collector import SlotCollector
from headrace.workers.collect.vector.collector import VectorCollector
from headrace.workers.collect.vector.episode_collector import EpisodeCollector
from headrace.workers.collect.vector.vector_policy import VectorPolicy
from headrace.workers.collect.whole_episodes import episode_ids, joined, whole_episodes
from headrace.workers.config import WorkerConfig, WorkerInfo, WorkerOptions, check_steps
from headrace.workers.envs import making
from headrace.workers.envs.access import EnvRequest
from headrace.workers.envs.declared_spaces import check_declared
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.worker_envs import WorkerEnvs, open_envs
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.league.league import League
from headrace.workers.policy_set import LeagueChange, PolicySet, SinglePolicy

_UNBOUNDED = Allowance()
_MOST_FRAGMENTS_WITHOUT_STEPS = 1000


class RecorderFactory(Protocol):
    def __call__(self, *, worker_index: int) -> BatchWriter: ...


class _Options(WorkerOptions, total=False):
    worker_index: int
    recorder: RecorderFactory | None
    worker_info: WorkerInfo | None


def _given_class(cls: type) -> Any:
    """The class as its author wrote it, also in a Ray actor. With `num_workers=0`, Ray must not be imported."""
    if "ray" not in sys.modules:
        return cls
    from headrace.cluster.ray_internals import class_behind_actor

    return class_behind_actor(cls)


class _Producer(NamedTuple):
    """A Producer made of a worker's private methods, since a user's subclass might define the public names."""

    begin: Callable[[int, int], None]
    load: Callable[[Mapping[PartKey, Nest], int], None]
    produce: Callable[[Allowance], Sequence[Produced]]
    under_way: Callable[[], UnderWay | None]
    wait_for_storage: Callable[[float], Outage | None]


class RolloutWorker(Closing, ProducerOwner, Generic[BatchT]):
    """Steps envs with a policy, and returns their steps as batches. It works in this process, or as a Ray actor.

    ```python
    with RolloutWorker("CartPole-v1", MLPPolicy, num_envs=4, seed=0) as worker:
        batch = worker.sample()
    ```

    It also takes these options of `WorkerSet`: `policy_config`, `observation_space`, `action_space`, `info_keys`,
    `use_action_mask`, `env_stepping`, `env_timeout_s`, `batch_mode`, `group_size`, `postprocess` and, for a PettingZoo
    env, `policies`, `policy_mapping_fn`, `policies_to_train`, `policy_map_capacity`, `deliver_frozen`,
    `keep_agents_together` and `include_state`.

    Args:
        env: A Gymnasium id, or a callable that returns a new Env, VectorEnv or PettingZoo env.
        policy: A class, factory or `PolicySpec`, or an instance, of which the worker takes a copy. By default it is
            `RandomPolicy`.
        num_envs: How many envs it steps: by default 1, or a VectorEnv's own size.
        rollout_fragment_length: The steps in an unroll.
        seed: Makes the envs, the policy and the episode ids repeatable.
        worker_index: Workers of one seed and different indices get different random numbers and episode ids.
        recorder: A callable that takes `worker_index=` and returns a `Recorder`. The worker writes each batch to it,
            and closes it.
        worker_info: Internal: the worker's place in a `WorkerSet`.

    Attributes:
        num_envs: How many envs it steps.
        weights_version: What new rows get as their `weights_version`: 0, until `set_weights` gives another.
    """

    @overload
    def __init__(
        self: "RolloutWorker[MultiAgentBatch]",
        env: making.MultiAgentEnvLike,
        policy: PolicyLike = None,
        num_envs: int | None = None,
        rollout_fragment_length: int = 50,
        seed: int | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "RolloutWorker[SampleBatch]",
        env: making.SingleAgentEnvLike,
        policy: PolicyLike = None,
        num_envs: int | None = None,
        rollout_fragment_length: int = 50,
        seed: int | None = None,
        **options: Unpack[_Options],
    ) -> None: ...

    def __init__(
        self,
        env: making.EnvLike,
        policy: PolicyLike = None,
        num_envs: int | None = None,
        rollout_fragment_length: int = 50,
        seed: int | None = None,
        *,
        worker_index: int = 0,
        recorder: RecorderFactory | None = None,
        worker_info: WorkerInfo | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        refuse_unknown("RolloutWorker", options, [*WorkerConfig.__annotations__, *_Options.__annotations__])
        config = WorkerConfig(env, policy, num_envs, rollout_fragment_length, seed, **options)
        self.rollout_fragment_length = config.rollout_fragment_length
        self.weights_version = 0
        worker_index = whole_number("worker_index", worker_index, 0)
        place = worker_info or WorkerInfo(worker_index, launch_number=worker_index)
        worker_index = place.worker_index
        self._context = place.context(config.seed, config.num_envs)
        self._counters = WorkerCounters(config.seed, place.launch_number, place.rank)
        self._info_columns = InfoColumns(config.info_keys)
        self._missing_keys = MissingKeys()
        self._mode = ActingMode()
        self._closed = False
        self._failed_change: Exception | None = None
        self._whole_episodes = config.whole_episodes
        self._group_size = config.group_size
        self._postprocess = config.postprocess
        self._allowance = _UNBOUNDED
        """The allowance of the request that the worker is serving."""
        self._samples: list[Collected] | None = None
        """While it serves a request: what `sample` has returned, which a subclass may yet alter."""
        self._policies: PolicySet
        with ExitStack() as cleanup, ExitStack() as in_context:
            in_context.enter_context(entered(self._context))
            self._envs = cleanup.enter_context(closing(self._open_envs(config)))
            info = self._checked_info(config, in_set=worker_info is not None)
            config.check_against(info)
            self._env_info = info
            self.num_envs = info.num_envs
            self._context = replace(self._context, num_envs=info.num_envs)
            in_context.enter_context(entered(self._context))
            self._envs.set_context(self._context)
            for setting in place.settings:
                self._envs.serve(setting, worker_index)
            self._policies = cleanup.enter_context(self._new_policies(config))
            self._recorder = recorder(worker_index=worker_index) if recorder else None
            if self._recorder:
                # Entered first, so that a SIGTERM during the recorder's close still flushes.
                cleanup.enter_context(closing(FlushOnSigterm(self._recorder.flush)))
                cleanup.enter_context(closing(self._recorder))
            self._stream_writer = self._recorder if isinstance(self._recorder, StreamWriter) else None
            self._wants_env_obs = self._stream_writer.wants_env_obs if self._stream_writer else False
            self._collector = self._new_collector(self._envs, config)
            cleanup.callback(self._collector.abandon)  # `abandon` closes the policies that were removed while in play.
            self._spans_requests = self._collector.under_way() is not None
            """Whether its episodes or unrolls may last from one request to the next."""
            self._given_class = _given_class(type(self))
            self._describe_policies()
            self._cleanup = cleanup.pop_all()

    def _open_envs(self, config: WorkerConfig) -> WorkerEnvs:
        return open_envs(config)

    def _checked_info(self, config: WorkerConfig, in_set: bool) -> EnvInfo:
        """Raises unless the envs have the declared spaces. `in_set` says that a WorkerSet relies on the declaration."""
        declared = config.declared_env_info()
        if declared is None:
            return self._envs.info
        info = check_declared(declared, self._envs.info, num_envs_counts=in_set)
        if in_set and info.steps_as_ready and config.env_stepping == "lockstep":
            raise OptionError(
                "env returns an EnvPool whose batch_size is below its num_envs. The learner must know that, "
                "and learns it by making one, so leave out observation_space and action_space."
            )
        return info

    def _new_policies(self, config: WorkerConfig) -> PolicySet:
        worker_index = self._context.worker_index
        seed = self._counters.next_seed()
        if self._env_info.multi_agent:
            return League.of_worker(config, self._env_info, worker_index, seed)
        return SinglePolicy(config, self._env_info.spaces[None], worker_index, seed)

    def _new_collector(self, envs: WorkerEnvs, config: WorkerConfig) -> Collector:
        info = self._env_info
        counters = self._counters
        columns = self._info_columns
        keep_env_obs = self._wants_env_obs is not False
        stepped = envs.for_collector(info, config.use_action_mask)
        if not isinstance(stepped, VectorEnv):
            return SlotCollector(
                stepped,
                info,
                self._policies,
                counters,
                columns,
                config,
                keep_env_obs,
                lockstep=not info.steps_as_ready,
                may_wait_for_ever=config.env_timeout_s is None,
            )
        kind = EpisodeCollector if config.whole_episodes else VectorCollector
        policy = VectorPolicy(self.policy, info.spaces[None], counters, stepped.num_envs, keep_env_obs)
        return kind(stepped, policy, counters, columns, config)

    def _describe_policies(self) -> None:
        policies = self._policies
        agent_spaces = list(self._env_info.spaces.values())

        def describe(policy_id: str) -> Mapping[str, object]:
            return describe_policy(policies.policy(policy_id), agent_spaces) if policy_id in policies.ids else {}

        if self._stream_writer:
            self._stream_writer.describe_policies_with(describe)

    @property
    def policy(self) -> Any:
        """The worker's own copy of a single-agent env's policy. For a PettingZoo env, use `get_policy`."""
        return self._policies.trained.get(DEFAULT_POLICY_ID)

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        """The worker's own copy of a policy. A single-agent worker gives its one policy, whatever the id.

        Raises:
            OptionError: The league has no such policy.
        """
        self._check_open()
        return self._policies.policy(policy_id)

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool = True,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> BatchT:
        """Steps the envs, and returns a `SampleBatch`, or a `MultiAgentBatch` for a PettingZoo env.

        By default that is one fragment: unrolls of `rollout_fragment_length` steps, about one for each env. Episodes go
        on from one call to the next. They are given up after an exception, and when `explore` or `random_actions`
        changes while rows are left over from the last call.

        With `batch_mode="episodes"` it returns whole groups, and at least one. `num_timesteps` then asks for at least
        that many steps in them. `num_episodes` must be a multiple of `group_size`, and its episodes stay sequences.

        Args:
            num_timesteps: Asks for at least that many steps, shared among the envs, in unrolls of whatever length fits.
            num_episodes: Asks for exactly that many new, whole episodes, as a flat batch. Each env plays its share, so
                short episodes are not favoured. It does not return if one of them never ends.
            explore: False asks the policy for its likeliest actions, and freezes the connectors' statistics.
            random_actions: Draws the actions uniformly, within any mask. The policy still runs, for its state and
                extras.
            force_reset: First gives up the episodes under way.

        Raises:
            OptionError: Both `num_timesteps` and `num_episodes` are given.
            BatchError: What the env or the policy returns does not fit its space, or its own earlier values.
            ClosedError: The worker is closed.
        """
        self._check_open()
        if num_timesteps is not None and num_episodes is not None:
            raise OptionError("Give num_timesteps or num_episodes, not both.")
        steps = None if num_timesteps is None else whole_number("num_timesteps", num_timesteps)
        if steps:
            check_steps(steps, "num_timesteps", self._env_info)
        episodes = None if num_episodes is None else whole_number("num_episodes", num_episodes, 1, limits.EPISODES)
        if episodes and episodes % self._group_size:
            raise OptionError(f"num_episodes={episodes} must be a multiple of group_size={self._group_size}.")
        self._mode = ActingMode(flag("explore", explore), flag("random_actions", random_actions))
        if flag("force_reset", force_reset) or episodes:
            self._collector.abandon()
        if self._whole_episodes:
            collected = self._sample(partial(self._collect_groups, steps or 1, episodes))
        elif episodes:
            collected = self._sample(partial(self._collect_episodes, episodes))
        else:
            collected = self._sample(partial(self._collect, self._allowance, steps))
        return cast(BatchT, collected.batch)  # The env decides which kind of batch it is.

    def _sample(self, collect: Callable[[], Collected]) -> Collected:
        try:
            with entered(self._context), deferred_signals.breakable():
                collected = collect()
                if self._postprocess:
                    collected = postprocessed(collected, self._postprocess, self._policies.policy)
        except BaseException:
            self._collector.abandon()  # Half a step may have been taken.
            raise
        if collected.expired:
            self._record(collected.expired.batch)
        self._record(collected.batch)
        if self._samples is not None:
            self._samples.append(collected)
        return collected

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("This worker is closed.")

    def _record(self, batch: Batch) -> None:
        if self._recorder and batch.count:
            with running_clock().in_stage(RECORDING), with_env_obs(batch, always=bool(self._wants_env_obs)):
                self._recorder.write(batch)

    def _collect(
        self, allowance: Allowance = _UNBOUNDED, steps: int | None = None, may_return_empty: bool = False
    ) -> Collected:
        length = self.rollout_fragment_length
        order = Order(length, self._mode, self.weights_version, allowance, steps, may_return_empty)
        collected = self._collector.collect(order)
        if self._info_columns.keys:
            self._missing_keys.note(self._info_columns.unseen(), len(collected.episodes.table), collected.batch.count)
        return collected

    def _collect_episodes(self, count: int) -> Collected:
        """Collects unrolls until `count` new episodes have ended, and picks out their rows."""
        first_id = self._counters.next_episode_id
        num_kept = count + self.num_envs  # The spare episodes take the place of any that are lost with their env.
        kept = list(range(first_id, first_id + num_kept))
        batches: list[Batch] = []
        incomplete: set[int] = set()
        while True:
            collected = self._collect()
            if collected.lost_ids:
                incomplete.update(collected.lost_ids)
                kept = sorted(set(range(first_id, first_id + num_kept + len(incomplete))) - incomplete)[:num_kept]
            eps_ids = episode_ids(collected.batch)
            if batches and eps_ids.isdisjoint(kept):
                incomplete |= eps_ids  # Quick envs play on while a slow one is awaited. Their rows must not pile up.
            else:
                batches.append(collected.batch)
            if collected.first_open_id > kept[count - 1]:
                break
        self._collector.abandon()
        return collected._replace(batch=whole_episodes(batches, kept[:count]))

    def _collect_groups(self, steps: int, num_episodes: int | None) -> Collected:
        """Collects until it has `num_episodes` if that is given, or else `steps`, or until all allowed groups end."""
        may_begin = num_episodes // self._group_size if num_episodes else self._allowance.may_begin
        begun_before = self._groups_under_way().num_begun
        left = may_begin
        count = 0
        pieces = []
        while True:
            collected = self._collect(Allowance(may_begin=left))
            count += collected.batch.count
            # A long episode takes many calls, whose empty results must not pile up.
            if collected.batch.count or len(collected.episodes.table) or collected.league.num_dropped:
                pieces.append(collected)
            under_way = self._groups_under_way()
            if may_begin is not None:
                left = may_begin - (under_way.num_begun - begun_before)
            if (count >= steps and not num_episodes) or (left == 0 and not under_way.num_open):
                return joined(pieces or [collected])
            if not count and left is None and len(pieces) >= _MOST_FRAGMENTS_WITHOUT_STEPS:
                raise OptionError(
                    f"The episodes of {len(pieces)} fragments gave no step. With deliver_frozen=False, "
                    "policy_mapping_fn must choose one of policies_to_train for some agent."
                )

    def _groups_under_way(self) -> UnderWay:
        under_way = self._collector.under_way()
        assert under_way
        return under_way

    def get_weights(self) -> Nest:
        """The policy's weights; for a PettingZoo env, a dict with those of each trained policy by its id."""
        self._check_open()
        return self._policies.get_weights()

    def set_weights(self, weights: Nest, version: int | None = None) -> None:
        """Loads weights into the worker's policies.

        Args:
            weights: As `get_weights` gives them. For a PettingZoo env, the dict may name any of the policies.
            version: The `weights_version` of the steps that are taken from now on. By default it stays as it is.
        """
        self._check_open()
        version = self.weights_version if version is None else whole_number("version", version, 0)
        self._policies.set_weights(weights)
        self.weights_version = version

    def close(self) -> None:
        """Closes the recorder, the worker's copies of the policies, and the envs. It may be called again.

        Every other method then raises `ClosedError`.
        """
        self._closed = True
        self._missing_keys.close()
        with entered(self._context):
            self._cleanup.close()

    def ask_envs(self, request: EnvRequest) -> list[object]:
        """Internal: serves a `WorkerSet`'s `call`, `get_attr` and `set_attr`."""
        self._check_open()
        with entered(self._context):
            return self._envs.serve(request, self._context.worker_index)

    @property
    def normalises(self) -> bool:
        """Internal: whether its envs have one of Gymnasium's normalising wrappers."""
        return self._envs.normalises

    def wrapper_statistics(self) -> Statistics:
        """Internal: a copy of the normalising wrappers' statistics."""
        self._check_open()
        return self._envs.read_statistics()

    def load_wrapper_statistics(self, statistics: Statistics, frozen: bool = False) -> None:
        """Internal: gives the normalising wrappers another worker's statistics."""
        self._check_open()
        self._envs.load_statistics(statistics, frozen)

    def flush_recording(self) -> None:
        """Internal: returns once all that it has sampled is in finished files."""
        if self._recorder:
            self._recorder.flush()

    def apply_league_change(self, change: LeagueChange) -> None:
        """Internal: serves a `WorkerSet`'s `add_policy`, `remove_policy` and the like."""
        self._check_open()
        try:
            with entered(self._context):
                self._policies.apply(change)
            self._describe_policies()  # An id may now stand for another policy.
        except Exception as error:
            self._failed_change = error  # Nobody waits for the calls that equip a new worker.
            raise

    def policies_in_use(self) -> Collection[int]:
        """Internal: tells a `WorkerSet` which policies it holds, removed ones too while an episode plays them."""
        return self._policies.in_use()

    def as_producer(self) -> Producer:
        """Internal: the worker as an aggregator sees it."""
        self._check_open()
        return _Producer(self._begin, self._load, self._produce, self._collector.under_way, self._wait_for_storage)

    def _begin(self, run: int, timestep: int) -> None:
        if self._failed_change:
            raise self._failed_change
        self._collector.abandon()
        self._missing_keys.close()  # From now on the aggregator warns, once for all workers.
        self._counters.timestep = max(self._counters.timestep, timestep)
        if run != self._counters.run:
            self._counters.begin(run)
            self._policies.reseed(self._counters.next_seed)

    def _load(self, parts: Mapping[PartKey, Nest], version: int) -> None:
        with entered(self._context):
            for (kind, policy_id), part in parts.items():
                if (kind, policy_id) == ALL_WEIGHTS:
                    self.set_weights(part)
                elif (value := self._policies.unstamped(policy_id, part)) is None:
                    continue  # The policy has been frozen or removed since.
                elif kind == "weights":
                    self.get_policy(policy_id).set_weights(value)
                else:
                    self.get_policy(policy_id).connectors.set_state(value)
        self.weights_version = version

    def _wait_for_storage(self, timeout_s: float) -> Outage | None:
        if self._stream_writer is None:
            return None
        with running_clock().in_stage(RECORDING):
            return self._stream_writer.wait_for_storage(timeout_s)

    def _produce(self, allowance: Allowance) -> list[Produced]:
        samples: list[Collected] = []
        self._allowance = allowance
        self._samples = samples
        try:
            batch = self._sample_for_request()
        finally:
            self._allowance = _UNBOUNDED
            self._samples = None
        last = samples[-1] if samples else Collected(batch, NO_EPISODES, NO_LEAGUE)
        is_altered = not samples or last.batch is not batch  # A subclass's `sample` may alter the batch.
        episodes = None if is_altered and isinstance(batch, SampleBatch) else last.episodes
        expired = [sample.expired for sample in samples if sample.expired]
        return [*expired, self._with_news(batch, episodes, last.league)]

    def _sample_for_request(self) -> Batch:
        """Calls a subclass's own `sample` whenever there is work, but never shows it an empty batch."""
        if not self._spans_requests:
            return self.sample()
        has_work = self._allowance.may_begin != 0 or self._groups_under_way().num_open
        if has_work and self._given_class.sample is not RolloutWorker.sample:
            return self.sample()
        self._check_open()
        self._mode = ActingMode()
        return self._sample(partial(self._collect, self._allowance, may_return_empty=True)).batch

    def _with_news(self, batch: Batch, episodes: Episodes | None, league: LeagueFacts) -> Produced:
        policies = self._policies
        return Produced(
            batch,
            episodes,
            league,
            {key: policies.stamped(key, own.drain_updates()) for key, own in policies.connectors().items()},
            self._recorder.buffer_size if self._recorder else 0,
            self._counters.timestep,
            self._info_columns.unseen() if self._info_columns.keys else None,
        )
