"""The learner's side of a WorkerSet: the policies whose weights are broadcast."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack

from headrace.core.errors import ClosedError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Batch, BatchT, PartKey, WeightsOwner
from headrace.core.nest import Nest
from headrace.core.process.context import entered
from headrace.policies import building, cloning, devices, worker_specs
from headrace.policies.spec import Config, PolicySpec
from headrace.policies.state import live_weights
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.access import Setting, Undo
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.fleet.compiled_checks import CompiledChecks
from headrace.workers.fleet.connector_sync import ConnectorSync
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.league.editor import LeagueEditor
from headrace.workers.league.league import League
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.league.policy_mapping import PolicyMapping
from headrace.workers.policy_set import LeagueChange, NewPolicy, PolicySet, Serials, SinglePolicy
from headrace.workers.rollout_worker import RecorderFactory, RolloutWorker
from headrace.workers.set_config import RankCheck

if TYPE_CHECKING:
    from headrace.workers.inference.central import CentralInference


class SampleOptions(TypedDict, total=False):
    num_timesteps: int | None
    num_episodes: int | None
    explore: bool
    random_actions: bool
    force_reset: bool


class LocalWorker(WeightsOwner, Generic[BatchT]):
    """Holds the caller's own policies. It steps no env, unless `sample()` is called to evaluate them."""

    def __init__(self, recipe: FleetRecipe) -> None:
        config = recipe.worker
        info = recipe.env_info
        seed = WorkerCounters(config.seed, 0).next_seed()  # The same on all ranks, whose weights must start out alike.
        self.central_inference: CentralInference | None = None
        """If there is one, the weights go to it instead of to the workers."""
        self.policy_set: PolicySet
        self.editor: LeagueEditor | None = None
        """None unless the env has several agents."""
        self.lock = threading.RLock()
        """Held while the league changes, or a worker is given its policies."""
        self._serials_broadcast: dict[PartKey, int] = {}
        """For each part in the weights channel, the latest serial of its policy when it was sent."""
        self._weights_fn = recipe.settings.weights_fn
        self._sampler: RolloutWorker[BatchT] | None = None
        """The worker behind `sample()`. The first call makes it."""
        self._known_to_sampler: dict[str, Serials] = {}
        self.statistics_of_workers: Callable[[], Statistics] = dict
        """Gives `sample()` the statistics of the workers' normalising wrappers. The fleet sets it."""
        self._closed = False
        self.worker_info = recipe.learner_info
        """The learner's WorkerInfo, with all that `set_attr` has set so far. Each worker's is made from it."""
        with ExitStack() as cleanup, entered(self.worker_info.context(config.seed, info.num_envs)):
            if info.multi_agent:
                self.editor = cleanup.enter_context(
                    LeagueEditor(config, info, seed, self._weights_fn, is_remote=recipe.num_workers > 0)
                )
                self.policy_set = self.editor.league
                config = replace(config, policy=None, policies={}, policies_to_train=None, policy_mapping_fn=None)
                # `policy_config` is part of each policy's spec by now, and may name torch's classes.
                config.policy_config = None
            else:
                self.policy_set = cleanup.enter_context(SinglePolicy(config, info.spaces[None], 0, seed, adopt=True))
                sent = worker_specs.for_workers(config.policy, self.policy)
                if sent is not config.policy:
                    config = replace(config, policy=sent, policy_config=None)
            self._cleanup = cleanup.pop_all()
        self.connector_sync = ConnectorSync(self.policy_set, recipe.learner_info.rank)
        self._num_gpus = recipe.settings.num_gpus
        self._config = config
        self._compiled_checks = CompiledChecks()
        self._rank = RankCheck(recipe.settings)
        self.worker_config = self._config_on_devices(in_actor=True)
        """What an actor is made from. A league's policies follow one by one, and then its mapping."""

    def _on_devices(self, config: Config | None, in_actor: bool) -> Config | None:
        """The config with device names that are right in a worker. An inline worker sees the learner's GPUs."""
        if not config or (self._num_gpus and not in_actor):
            return config
        return devices.for_actor(config, self._num_gpus)

    def _spec_on_devices(self, spec: PolicySpec, in_actor: bool) -> PolicySpec:
        return replace(spec, config=self._on_devices(spec.config, in_actor)) if spec.config else spec

    def _config_on_devices(self, in_actor: bool) -> WorkerConfig:
        config = self._config
        if isinstance(config.policy, PolicySpec):
            config = replace(config, policy=self._spec_on_devices(config.policy, in_actor))
        return replace(config, policy_config=self._on_devices(config.policy_config, in_actor))

    @property
    def policy(self) -> Any:
        """The policy of a single-agent env: the instance that was given, or the one made from the class."""
        return self.policy_set.trained.get(DEFAULT_POLICY_ID)

    @property
    def policy_ids(self) -> list[str]:
        return self.policy_set.ids

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        """A frozen one may have to be read from disk. A change to it reaches the workers with the next batch."""
        self.check_open()
        if self.editor is None:
            return self.policy_set.policy(policy_id)
        with self.lock:
            return self.editor.lend(policy_id)

    def serials(self) -> dict[str, Serials]:
        """Each league policy's serials, after a check for frozen policies that were changed in place."""
        if self.editor is None:
            return {}
        with self.lock:
            self.editor.notice_changes()
            return {policy_id: member.serials for policy_id, member in self.editor.league.members.items()}

    def packed_mapping(self) -> PackedMapping | None:
        """A league's mapping as it is now, for a process that has none yet."""
        return self.editor.mapping.pack_whole(self.editor.league.members) if self.editor else None

    def new_policy(
        self, policy_id: str, pack: Callable[[str], worker_specs.PackedPolicy] | None = None, in_actor: bool = True
    ) -> NewPolicy:
        """A league's policy as it is now, on a device that the workers have."""
        assert self.editor
        league = self.editor.league
        spec, state = (pack or league.pack)(policy_id)
        packed = worker_specs.PackedPolicy(self._spec_on_devices(spec, in_actor), state)
        return NewPolicy(policy_id, packed, policy_id in league.trained, league.serials(policy_id))

    def changes(
        self,
        known: dict[str, Serials],
        new_policy: Callable[[str], NewPolicy] | None = None,
        wanted: Mapping[str, Serials] | None = None,
        among: Collection[str] | None = None,
    ) -> Iterator[LeagueChange]:
        """The changes, one for each policy, that take a worker from the `known` league to the `wanted` or present one.

        `known` is updated as each change is taken. With `among`, only those ids are compared.
        """
        if wanted is None:
            members = self.editor.league.members if self.editor else {}
            compared = members if among is None else among
            wanted = {policy_id: members[policy_id].serials for policy_id in compared if policy_id in members}
        for policy_id in list(known if among is None else among):
            if policy_id in known and policy_id not in wanted:
                yield LeagueChange(removed=[policy_id])
                del known[policy_id]
        for policy_id, serials in wanted.items():
            if known.get(policy_id) != serials:
                new = (new_policy or self.new_policy)(policy_id)
                yield LeagueChange([new])
                known[policy_id] = new.serials

    def new_worker(self, worker_index: int = 0, recorder: RecorderFactory | None = None) -> RolloutWorker[BatchT]:
        """A worker in this process, which shares no weights with the learner. It has no league's policies yet."""
        config = self._config_on_devices(in_actor=False)
        given = config.policy
        if not building.is_instance(given):
            spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
            config = replace(config, policy=cloning.unshared(spec, self.policy))
        worker_info = self.worker_info._replace(worker_index=worker_index, launch_number=worker_index)
        worker: RolloutWorker[BatchT] = RolloutWorker(**vars(config), recorder=recorder, worker_info=worker_info)
        return worker

    def update_league_of(
        self,
        worker: RolloutWorker[BatchT],
        known: dict[str, Serials],
        mapping: PolicyMapping | None,
        among: Collection[str] | None = None,
    ) -> None:
        """Brings the league of a worker in this process up to date. `known` and `among` are as for `changes`."""
        for change in self.changes(known, self._unshared, among=among):
            worker.apply_league_change(change)
        worker.apply_league_change(LeagueChange(mapping=mapping))

    def _unshared(self, policy_id: str) -> NewPolicy:
        """As `new_policy`, for a worker in this process: the copy shares no weights with the learner's policies."""
        assert self.editor
        league = self.editor.league
        new = self.new_policy(policy_id, in_actor=False)
        spec = cloning.unshared(new.packed.spec, league.policy_map.peek(policy_id), *league.trained.values())
        return new._replace(packed=new.packed._replace(spec=spec))

    def get_weights(self) -> Nest:
        """The policy's weights; for a multi-agent env, those of each trained policy by its id."""
        self.check_open()
        if self.editor:
            return self.editor.weights()
        return self._weights_fn() if self._weights_fn else self.policy_set.get_weights()

    def _live_weights(self) -> Nest:
        """As `get_weights`, but they may share memory with the policies: for a reader that copies them at once."""
        self.check_open()
        if self._weights_fn:
            return self.get_weights()
        live = {policy_id: live_weights(policy) for policy_id, policy in self.policy_set.trained.items()}
        return live if self.editor else live[DEFAULT_POLICY_ID]

    def set_weights(self, weights: Nest) -> None:
        """Takes what `get_weights` gives. For a multi-agent env it may name any policies, frozen ones too."""
        self.check_open()
        for policy_id, own in self.policy_set.by_id(weights).items():
            if self.editor is None:
                self.policy.set_weights(own)
            else:
                with self.lock:
                    self.editor.set_weights(policy_id, own)

    def sample(self, **options: Unpack[SampleOptions]) -> BatchT:
        """`RolloutWorker.sample` in this process, on the current weights. Nothing of it reaches the stream."""
        self.check_open()
        if self._sampler is None:
            self._sampler = self._cleanup.enter_context(self.new_worker())
        with self.lock:
            if self.editor:
                self.editor.notice_changes()
            self.update_league_of(self._sampler, self._known_to_sampler, self.policy_set.mapping)
        self._sampler.as_producer().load(self.current_parts(), 0)
        if self._sampler.normalises:
            self._sampler.load_wrapper_statistics(self.statistics_of_workers(), frozen=True)
        return self._sampler.sample(**options)

    def current_parts(self) -> dict[PartKey, Nest]:
        """The weights and connector states that a worker loads, unless a server acts for it."""
        return self.policy_set.weight_parts(self._live_weights()) | self.policy_set.connector_parts()

    def note_setting(self, change: Setting | Undo) -> None:
        """Applies a `set_attr`, or its undoing, to the envs of `sample()`. A setting is kept for later workers."""
        if isinstance(change, Setting):
            change = change._replace(create=True)
        if self._sampler:
            self._sampler.ask_envs(change)
        if isinstance(change, Setting):
            others = [other for other in self.worker_info.settings if other.name != change.name]
            self.worker_info = self.worker_info._replace(settings=[*others, change])

    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        self._rank.check()
        if self.central_inference is None:
            parts = self.current_parts()
        else:
            weights = self.policy_set.by_id(self._live_weights())
            connectors = self.policy_set.connector_parts()
            parts = {**self.central_inference.publish(weights, connectors, version, timeout_s), **connectors}
        return self._with_outdated_emptied(parts, self.editor.league) if self.editor else parts

    def _with_outdated_emptied(self, parts: dict[PartKey, Nest], league: League) -> dict[PartKey, Nest]:
        """Adds None for each part of a policy that was frozen or removed, since the channel would keep that part."""
        sent = self._serials_broadcast
        members = league.members
        outdated = []
        for key, serial in sent.items():
            member = members.get(key[1])
            if member is None or member.serials.latest != serial:
                outdated.append(key)
        for key in outdated:
            del sent[key]
        sent |= {key: league.serials(key[1]).latest for key in parts}
        return dict.fromkeys(outdated) | parts

    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        unstamped = self.policy_set.unstamped
        plain_updates = [{policy_id: unstamped(policy_id, own) for policy_id, own in one.items()} for one in updates]
        self.connector_sync.merge(plain_updates)

    def check_acting(self, batch: Batch) -> None:
        self._rank.check()
        self._compiled_checks.check(self.policy_set.trained, batch)

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("This WorkerSet is closed, and its local worker with it.")

    def close(self) -> None:
        self._closed = True
        self._cleanup.close()
