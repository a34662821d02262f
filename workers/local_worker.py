"""The learner's side of a WorkerSet: the policies whose weights are broadcast."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack

from headrace.core.context import entered
from headrace.core.interfaces import DEFAULT_POLICY_ID, BatchT, PartKey, WeightsOwner
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.spec import PolicySpec, on_cpu
from headrace.workers.connector_sync import ConnectorSync
from headrace.workers.env_access import Setting
from headrace.workers.identity import Identity
from headrace.workers.multi_agent.league import League
from headrace.workers.multi_agent.policy_mapping import PolicyMapping
from headrace.workers.plan import WorkerPlan
from headrace.workers.policy_set import LeagueChange, NewPolicy, PolicySet, SinglePolicy
from headrace.workers.rollout_worker import RecorderFactory, RolloutWorker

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

    def __init__(self, plan: WorkerPlan) -> None:
        config, info = plan.worker, plan.env_info
        seed = Identity(config.seed, 0).next_seed()  # The same on all ranks, whose weights must start out alike.
        self.central_inference: CentralInference | None = None
        """If there is one, the weights go to it instead of to the workers."""
        self.policy_set: PolicySet
        self._weights_fn = plan.settings.weights_fn
        self._evaluator: RolloutWorker[BatchT] | None = None
        self._evaluated: set[str] = set()
        self.assignment = plan.learners
        """Its own, with all that was set on the envs so far. Each worker's is made from it."""
        with ExitStack() as cleanup, entered(self.assignment.context(config.seed, info.num_envs)):
            if info.multi_agent:
                self.policy_set = league = cleanup.enter_context(League(config, info, 0, seed, adopt=True))
                league.check(league.mapping)
                config = replace(config, policy=None, policies={}, policies_to_train=None, policy_mapping_fn=None)
                config.policy_config = None  # It is part of each policy's spec by now, and may name torch's classes.
            else:
                self.policy_set = cleanup.enter_context(SinglePolicy(config, info.spaces[None], 0, seed, adopt=True))
                if (sent := building.for_workers(config.policy, self.policy)) is not config.policy:
                    config = replace(config, policy=sent, policy_config=None)
            self._cleanup = cleanup.pop_all()
        self.connector_sync = ConnectorSync(self.policy_set, plan.learners.rank)
        self._num_gpus = plan.settings.num_gpus
        if not self._num_gpus:
            sent = on_cpu(config.policy) if isinstance(config.policy, PolicySpec) else config.policy
            config = replace(config, policy=sent, policy_config=on_cpu(PolicySpec(config=config.policy_config)).config)
        self.worker_config = config
        """What a worker is made from. A league's policies follow one by one, and then its mapping."""

    @property
    def policy(self) -> Any:
        """The policy of a single-agent env: the instance that was given, or the one made from the class."""
        return self.policy_set.trained.get(DEFAULT_POLICY_ID)

    @property
    def policy_ids(self) -> list[str]:
        return self.policy_set.ids

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        """A frozen one may have to be read from disk, and changing it changes no worker's copy."""
        return self.policy_set.policy(policy_id)

    def newcomers(
        self, known: Container[str], pack: Callable[[str], building.PackedPolicy] | None = None
    ) -> Iterator[NewPolicy]:
        """As `PolicySet.newcomers`, each on a device that the workers have."""
        for new in self.policy_set.newcomers(known, pack):
            spec, state = new.packed
            yield NewPolicy(
                new.policy_id, building.PackedPolicy(spec if self._num_gpus else on_cpu(spec), state), new.train
            )

    def new_worker(self, worker_index: int = 0, recorder: RecorderFactory | None = None) -> RolloutWorker[BatchT]:
        """One in this process, which shares no weights with the learner. A league's policies come by `equip`."""
        config = self.worker_config
        if not building.is_instance(given := config.policy):
            spec = given if isinstance(given, PolicySpec) else PolicySpec(given)
            config = replace(config, policy=building.unshared(spec, self.policy))
        assignment = self.assignment._replace(worker_index=worker_index, serial=worker_index)
        worker: RolloutWorker[BatchT] = RolloutWorker(**vars(config), recorder=recorder, assignment=assignment)
        return worker

    def equip(self, worker: RolloutWorker[BatchT], known: set[str], mapping: PolicyMapping | None) -> None:
        """Gives a worker in this process the policies beyond the `known`, which grows, and the mapping."""
        for policy_id, (spec, state), train in self.newcomers(known):
            packed = building.PackedPolicy(building.unshared(spec, self.policy_set.trained.get(policy_id)), state)
            worker.apply_league_change(LeagueChange(NewPolicy(policy_id, packed, train)))
            known.add(policy_id)
        worker.apply_league_change(LeagueChange(mapping=mapping))

    def get_weights(self) -> Nest:
        """The policy's weights; for a multi-agent env, those of each trained policy by its id."""
        return (self._weights_fn or self.policy_set.get_weights)()

    def set_weights(self, weights: Nest) -> None:
        self.policy_set.set_weights(weights)

    def sample(self, **options: Unpack[SampleOptions]) -> BatchT:
        """`RolloutWorker.sample` in this process, on the current weights. Nothing of it reaches the stream."""
        if self._evaluator is None:
            self._evaluator = self._cleanup.enter_context(self.new_worker())
        self.equip(self._evaluator, self._evaluated, self.policy_set.mapping)
        self._evaluator.as_producer().load(self.current_parts(), 0)
        return self._evaluator.sample(**options)

    def current_parts(self) -> dict[PartKey, Nest]:
        """What a worker that acts for itself loads."""
        return self.policy_set.weight_parts(self.get_weights()) | self.policy_set.connector_parts()

    def remember(self, setting: Setting) -> None:
        """For every later worker, in the order in which the attributes were last set."""
        others = [other for other in self.assignment.settings if other.name != setting.name]
        self.assignment = self.assignment._replace(settings=[*others, setting])
        if self._evaluator:
            self._evaluator.ask_envs(setting)

    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        if self.central_inference is None:
            return self.current_parts()
        weights, connectors = self.get_weights(), self.policy_set.connector_parts()
        notices = self.central_inference.publish(self.policy_set.by_id(weights), connectors, version, timeout_s)
        return {**notices, **connectors}

    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        self.connector_sync.merge(updates)

    def close(self) -> None:
        self._cleanup.close()
