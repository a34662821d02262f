"""The workers of a WorkerSet as Ray actors: it starts, equips, replaces and stops them."""

import copy
import itertools
import logging
import pickle
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from headrace.cluster.actors import Actors, Needs, launcher
from headrace.core import pickling
from headrace.core.errors import OptionTypeError, WorkerError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Actor, Batch, FleetListener
from headrace.policies import building
from headrace.workers.fleet import BaseFleet
from headrace.workers.inference.central import CentralInference
from headrace.workers.local_worker import LocalWorker
from headrace.workers.multi_agent.policy_mapping import PolicyMapping
from headrace.workers.plan import WorkerPlan
from headrace.workers.policy_set import LeagueChange, NewPolicy
from headrace.workers.remote_worker import RemoteRolloutWorker
from headrace.workers.shipping import Shipped, Surroundings, sealed

logger = logging.getLogger("headrace")

_CLOSE_S = 2.0
_CLOSE_WHILE_RECORDING_S = 60.0


class ActorFleet(BaseFleet):
    def __init__(self, plan: WorkerPlan, local: LocalWorker[Batch]) -> None:
        super().__init__(plan, local)
        settings, mapping = plan.settings, local.policy_set.mapping
        self._config, self._recorder, self._timeout_s = (
            local.worker_config,
            plan.recorder,
            settings.worker_start_timeout_s,
        )
        self._mapping = mapping and self.for_workers(mapping)
        if building.is_instance(self._config.policy):
            building.copy_of(self._config.policy)  # Raises before Ray starts, and more clearly.
        self._surroundings = Surroundings.here()
        self._needs = Needs(settings.num_cpus, settings.num_gpus, settings.resources or {})
        self._members: list[Actor] = []
        self._indices = itertools.count(1)
        self._central: CentralInference | None = None
        server_cpus = self.spec.central_inference * settings.num_inference_servers * settings.inference_num_cpus
        with ExitStack() as cleanup:
            cpus = plan.num_workers * settings.num_cpus + server_cpus
            self._actors = Actors(settings.address, cpus, settings.wait_for_resources)
            cleanup.callback(self._actors.close)
            self._launch = launcher(RemoteRolloutWorker, **self._actors.options(self._needs))
            if self.spec.central_inference:
                self._central = local.central_inference = CentralInference(self._actors, plan, local.policy_set)
                cleanup.callback(self._central.close)
                self._central.start_servers()
                if not plan.env_info.multi_agent:
                    client = self._central.client(DEFAULT_POLICY_ID)
                    self._config = replace(self._config, policy=client.spec, policy_config=None)
            cleanup.callback(self._retire_all)
            self.resize(plan.num_workers)
            self._cleanup = cleanup.pop_all()

    def members(self) -> list[Actor]:
        return list(self._members)

    def subscribe(self, listener: FleetListener) -> Callable[[], None]:
        if self._central:
            self._central.limit_restarts(listener.max_restarts)
        return super().subscribe(listener)

    def for_workers(self, mapping: PolicyMapping) -> PolicyMapping:
        """A copy as it is now. A worker that starts later must not see a strategy ahead of its policies."""
        try:
            copy: PolicyMapping = pickle.loads(pickling.dumps(mapping))
        except Exception as error:
            raise OptionTypeError(f"policy_mapping_fn cannot be pickled for the workers: {error}") from error
        return copy

    def announce(self, mapping: PolicyMapping, known: set[str]) -> Callable[[], object]:
        self._mapping, change = mapping, LeagueChange(next(self._newcomers(known), None), mapping)
        # A worker that is slow still gets it, in order; one that is dead, through its replacement.
        return partial(
            self._actors.call, self.members(), "apply_league_change", sealed(change), timeout_s=self._timeout_s
        )

    def _newcomers(self, known: Container[str]) -> Iterator[NewPolicy]:
        return self._local.newcomers(known, self._central.client if self._central else None)

    def _start(self) -> Actor:
        config = self._config
        if building.is_instance(policy := config.policy):  # Ray's pickler takes no TorchScript, and no DDP wrapper.
            config = copy.copy(config)
            vars(config)["policy"] = pickling.Pickled(lambda: building.copy_of(policy).pickled)
        actor = self._launch(Shipped(self._surroundings, config), next(self._indices), self._recorder)
        for new in self._newcomers(()):
            actor.apply_league_change.remote(sealed(LeagueChange(new)))
        if self._mapping:
            actor.apply_league_change.remote(sealed(LeagueChange(mapping=self._mapping)))
        return actor

    def resize(self, num_workers: int) -> None:
        with self.lock:
            self._actors.check(max(num_workers - len(self._members), 0), self._needs)
            added = [self._start() for _ in range(len(self._members), num_workers)]
            self._members, removed = self._members[:num_workers] + added, self._members[num_workers:]
        try:
            if listener := self._listener:
                listener.on_change(added, removed)
        finally:
            self._retire(removed)

    def stop(self, member: Actor, alive: bool) -> None:
        """One that has failed first finishes its recording, if it still can."""
        try:
            if alive and self._recorder:
                self._retire([member])
            else:
                self._actors.stop([member], 0)
        except WorkerError as error:  # An env that is broken may not close either.
            logger.warning("%s", error)

    def replace(self, member: Actor) -> Actor | None:
        with self.lock:
            if member not in self._members:
                return None
            self._members[self._members.index(member)] = successor = self._start()
            return successor

    def _retire(self, actors: Sequence[Actor]) -> None:
        silent = self._actors.stop(actors, _CLOSE_WHILE_RECORDING_S if self._recorder else _CLOSE_S)
        if silent and self._recorder:
            logger.warning("%s did not close, so the rows that they had not yet written are lost.", silent)

    def _retire_all(self) -> None:
        with self.lock:
            members, self._members = self._members, []
        self._retire(members)

    def close(self) -> None:
        self._cleanup.close()
