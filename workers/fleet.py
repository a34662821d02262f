"""The workers of a WorkerSet, as an aggregator sees them."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from headrace.cluster.environment import import_ray
from headrace.core.closing import Closing
from headrace.core.episodes import Episode
from headrace.core.errors import OptionError
from headrace.core.interfaces import DEFAULT_SAMPLE_TIMEOUT_S, Actor, Batch, Evaluation, FleetListener
from headrace.workers.env_access import EnvRequest, Setting
from headrace.workers.local_worker import LocalWorker
from headrace.workers.multi_agent.policy_mapping import PolicyMapping
from headrace.workers.plan import WorkerPlan
from headrace.workers.rollout_worker import RolloutWorker

if TYPE_CHECKING:
    from headrace.workers.evaluator import Evaluator


class BaseFleet(Closing):
    """A Fleet without actors. Hold `lock` while the league changes, since new workers are equipped from it."""

    def __init__(self, plan: WorkerPlan, local: LocalWorker[Batch]) -> None:
        self.spec = plan.spec
        self.lock = threading.RLock()
        self._plan, self._local = plan, local
        self._evaluator: Evaluator | None = None
        self._listener: FleetListener | None = None

    def members(self) -> list[Actor]:
        return []

    def inline_worker(self) -> RolloutWorker[Batch] | None:
        return None

    def index_of(self, member: Actor) -> int | None:
        members = self.members()
        return members.index(member) + 1 if member in members else None

    def can_replace(self, member: Actor) -> bool:
        return member in self.members()

    def stop(self, member: Actor, alive: bool) -> None:
        return None

    def shortage(self, member: Actor, late: bool) -> str | None:
        return None

    def claim_run(self, run: int) -> int:
        return self._plan.claim_run(run)

    def replace(self, member: Actor) -> Actor | None:
        return None

    def subscribe(self, listener: FleetListener) -> Callable[[], None]:
        earlier, self._listener = self._listener, listener
        if earlier:
            earlier.on_takeover()

        def unsubscribe() -> None:
            if self._listener is listener:
                self._listener = None

        return unsubscribe

    @property
    def _sample_timeout_s(self) -> float:
        return self._listener.sample_timeout_s if self._listener else DEFAULT_SAMPLE_TIMEOUT_S

    def evaluate(self, evaluation: Evaluation) -> Future[list[Episode]]:
        with self.lock:
            if self._evaluator is None:
                import_ray()
                from headrace.workers.evaluator import Evaluator

                self._evaluator = Evaluator(self._plan, self._local, self.lock)
        return self._evaluator.submit(evaluation, self._sample_timeout_s)

    def stop_evaluating(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator:
            evaluator.close()

    def for_workers(self, mapping: PolicyMapping) -> PolicyMapping:
        """Raises if the workers could not be given it."""
        return mapping

    @abstractmethod
    def ask_envs(self, request: EnvRequest) -> list[object]:
        """The answers of all workers' envs, in order. A setting that they accept is remembered for later workers."""

    @abstractmethod
    def resize(self, num_workers: int) -> None: ...

    @abstractmethod
    def announce(self, mapping: PolicyMapping, known: set[str]) -> Callable[[], object]:
        """Notes the mapping, and any policy beyond the `known`. What it returns tells the workers, outside the lock."""


class InlineFleet(BaseFleet):
    """One worker, in this process."""

    def __init__(self, plan: WorkerPlan, local: LocalWorker[Batch]) -> None:
        super().__init__(plan, local)
        self._worker = local.new_worker(1, plan.recorder)
        try:
            local.equip(self._worker, set(), local.policy_set.mapping)
        except BaseException:
            self.close()
            raise

    def inline_worker(self) -> RolloutWorker[Batch]:
        return self._worker

    def ask_envs(self, request: EnvRequest) -> list[object]:
        answers = self._worker.ask_envs(request)
        if isinstance(request, Setting):
            self._local.remember(request)
        return answers

    def resize(self, num_workers: int) -> None:
        raise OptionError("A WorkerSet with num_workers=0 cannot be resized.")

    def announce(self, mapping: PolicyMapping, known: set[str]) -> Callable[[], object]:
        return partial(self._local.equip, self._worker, known, mapping)

    def close(self) -> None:
        self._worker.close()
