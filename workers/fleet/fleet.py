"""The workers of a WorkerSet, as an aggregator sees them."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from headrace.cluster.environment import import_ray
from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS
from headrace.core import limits
from headrace.core.batch.episodes import Episode
from headrace.core.checks import whole_number
from headrace.core.closing import Closing
from headrace.core.errors import OptionError
from headrace.core.interfaces import (
    DEFAULT_SAMPLE_TIMEOUT_S,
    Batch,
    EnvWorkers,
    EvaluationRequest,
    FaultLimits,
    FleetListener,
    Member,
)
from headrace.core.process.interrupts import deferred_signals
from headrace.workers.collect.counters import NUM_SEEDS
from headrace.workers.envs import wrapper_statistics
from headrace.workers.envs.access import Call, EnvRequest, Setting
from headrace.workers.envs.making import EnvLike
from headrace.workers.envs.wrapper_statistics import Statistics
from headrace.workers.fleet import saved_settings
from headrace.workers.fleet.evaluation_rounds import tasks_of
from headrace.workers.fleet.local_worker import LocalWorker
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.league.checked_mapping import CheckedMapping
from headrace.workers.league.policy_mapping import PolicyMapping
from headrace.workers.policy_set import Serials
from headrace.workers.rollout_worker import RolloutWorker

if TYPE_CHECKING:
    from headrace.workers.fleet.evaluator import Evaluator, PendingStatistics


class BaseFleet(Closing, EnvWorkers):
    """What a Fleet does with or without actors.

    Hold `lock` while the league changes, since a worker that starts gets its policies from the league.
    """

    def __init__(self, recipe: FleetRecipe, local: LocalWorker[Batch]) -> None:
        self.spec = recipe.spec
        self.lock = local.lock
        self._recipe = recipe
        self._local = local
        self._evaluator: Evaluator | None = None
        self._listener: FleetListener | None = None
        self._limits: FaultLimits | None = None
        local.statistics_of_workers = self._statistics_for_local_envs

    def members(self) -> tuple[Member, ...]:
        return ()

    def inline_worker(self) -> RolloutWorker[Batch] | None:
        return None

    def subscribe(self, listener: FleetListener, limits: FaultLimits) -> Callable[[], None]:
        earlier = self._listener
        self._listener = listener
        self._limits = limits
        if earlier:
            earlier.close("This aggregator is closed: a newer one took over its WorkerSet.")

        def unsubscribe() -> None:
            if self._listener is listener:
                self._listener = None
                self._limits = None

        return unsubscribe

    @property
    def _sample_timeout_s(self) -> float:
        return self._limits.sample_timeout_s if self._limits else DEFAULT_SAMPLE_TIMEOUT_S

    def evaluate(self, evaluation: EvaluationRequest) -> Future[list[Episode]]:
        whole_number("num_episodes", evaluation.num_episodes, maximum=limits.EPISODES)
        if evaluation.seed is not None:
            evaluation = evaluation._replace(seed=whole_number("seed", evaluation.seed, 0, NUM_SEEDS))
        if evaluation.env is not None:  # Building a WorkerConfig checks this env as it checks the stream's.
            config = replace(self._recipe.worker, env=cast(EnvLike, evaluation.env))
            evaluation = evaluation._replace(env=config.env)
        with self.lock:
            self._local.check_open()
            if self._evaluator is None:
                import_ray()
                from headrace.workers.fleet.evaluator import Evaluator

                self._evaluator = Evaluator(self._recipe, self._local)
        fault_limits = self._limits or FaultLimits(DEFAULT_MAX_RESTARTS, DEFAULT_SAMPLE_TIMEOUT_S, False)
        return self._evaluator.submit(evaluation, fault_limits, self._pending_statistics())

    def _pending_statistics(self) -> "PendingStatistics":
        """The workers' statistics for an evaluation. It asks for them, but does not wait."""
        from headrace.workers.fleet.evaluator import PendingStatistics

        return PendingStatistics(self._statistics(), {})

    def _statistics_for_local_envs(self) -> Statistics:
        """The statistics for the learner's own envs: pooled over the workers with the first worker's settings."""
        worker_info = self._local.worker_info
        tasks = tasks_of(worker_info.settings, worker_info.num_workers, self.spec.num_envs)
        like_first = [statistics for index, statistics in self._statistics().items() if tasks[index] == tasks[1]]
        return wrapper_statistics.pooled(like_first)

    def stop_evaluating(self) -> None:
        evaluator = self._evaluator
        self._evaluator = None
        if evaluator:
            evaluator.close()

    def delivers(self, policy_id: str) -> bool:
        if policy_id not in self._local.policy_ids:
            return False
        return self._recipe.worker.deliver_frozen or policy_id in self._local.policy_set.trained

    def saved_settings(self) -> dict[str, object]:
        worker_info = self._local.worker_info
        saved: dict[str, object] = {}
        for setting in worker_info.settings:
            saved[setting.name] = saved_settings.to_json(setting, worker_info.num_workers, self.spec.num_envs)
        statistics = self._statistics()
        if statistics:
            # A RunningMeanStd that `set_attr` gave is saved with the statistics, which hold its present values.
            saved = {name: entry for name, entry in saved.items() if name not in wrapper_statistics.ATTRIBUTES}
            saved[wrapper_statistics.SAVED_NAME] = saved_settings.statistics_to_json(statistics)
        return saved

    def resume(self, run: int, settings: Mapping[str, object]) -> int:
        self._resume_settings(settings)
        recording = self._recipe.recorder
        return recording.claim_run(self.spec.rank, run) if recording else run

    def _resume_settings(self, saved: Mapping[str, Any]) -> None:
        """Gives the workers a saved state's settings, except those that `set_attr` has set on this WorkerSet."""
        with self.lock:
            worker_info = self._local.worker_info
            sizes = worker_info.num_workers, self.spec.num_envs
            set_here = {setting.name for setting in worker_info.settings if not setting.resumed}
            entries = {name: entry for name, entry in saved.items() if name not in set_here}
            statistics: dict[int, Statistics] = {}
            saved_statistics = entries.pop(wrapper_statistics.SAVED_NAME, None)
            if saved_statistics and set_here.isdisjoint(wrapper_statistics.ATTRIBUTES):
                statistics = saved_settings.statistics_from_json(saved_statistics, *sizes)
            settings = [saved_settings.from_json(name, entry, *sizes) for name, entry in entries.items()]
            if settings or statistics:
                self._send_resumed(settings, statistics)
            for setting in settings:
                self._local.note_setting(setting)

    def change_league(
        self,
        checked_mapping: Callable[[], CheckedMapping | None],
        edit: Callable[[PolicyMapping], object] = lambda mapping: None,
        touched: Collection[str] = (),
        timeout_s: float | None = None,
    ) -> None:
        """Makes an edit to the learner's league, and tells the aggregator and the workers.

        `checked_mapping` gives the mapping that is to hold, or None for the present one, and raises if the edit is
        refused. `touched` are the policies that the edit removes, freezes or unfreezes.
        """
        editor = self._local.editor
        assert editor
        with deferred_signals:
            with self.lock:
                editor.notice_changes()
                mapping = checked_mapping()
                if self._evaluator:
                    self._evaluator.keep(touched)
                edit(mapping or editor.mapping)
                tell_workers = self.announce(editor.edits.policy_ids, mapping)
                edits = editor.commit(mapping)
            try:
                for policy_id, serial in edits.retired:
                    if listener := self._listener:
                        listener.retire(policy_id, serial)
            finally:
                tell_workers(timeout_s)

    def follow_league(self, timeout_s: float | None) -> None:
        editor = self._local.editor
        if editor is None:
            return
        with self.lock:
            editor.notice_changes()
            editor.lent.await_next_use()
            has_new_mapping = editor.mapping.has_changed()
            has_new_policies = bool(editor.edits.policy_ids)
        if has_new_mapping:
            renewed = partial(editor.resent_mapping, await_missing=True, refuse_empty=True)
            self.change_league(renewed, timeout_s=timeout_s)
        elif has_new_policies:
            self.change_league(lambda: None, timeout_s=timeout_s)

    @abstractmethod
    def ask_envs(self, request: EnvRequest) -> list[object]:
        """The answers of all workers' envs, in order. A setting that they accept is remembered for later workers."""

    @abstractmethod
    def _send_resumed(self, settings: Sequence[Setting], statistics: Mapping[int, Statistics]) -> None:
        """Gives the present workers a saved state's settings, and each its statistics, before they next sample."""

    @abstractmethod
    def _statistics(self) -> Mapping[int, Statistics]:
        """By worker index, the statistics of its normalising wrappers. It is empty if the envs have none."""

    @abstractmethod
    def resize(self, num_workers: int) -> None: ...

    @abstractmethod
    def announce(self, policy_ids: Collection[str], mapping: CheckedMapping | None) -> Callable[[float | None], object]:
        """Notes the changed policies and any new mapping, under `lock`.

        Returns a function to call once `lock` is released. It takes a timeout, and sends the change to the workers.
        """


class InlineFleet(BaseFleet):
    """One worker, in this process."""

    def __init__(self, recipe: FleetRecipe, local: LocalWorker[Batch]) -> None:
        super().__init__(recipe, local)
        self._worker = local.new_worker(1, recipe.recorder)
        self._known: dict[str, Serials] = {}
        try:
            local.update_league_of(self._worker, self._known, local.policy_set.mapping)
        except BaseException:
            self.close()
            raise

    def inline_worker(self) -> RolloutWorker[Batch]:
        return self._worker

    def ask_envs(self, request: EnvRequest) -> list[object]:
        answers = self._worker.ask_envs(request)
        if not isinstance(request, Call):
            self._local.note_setting(request)
        return answers

    def _send_resumed(self, settings: Sequence[Setting], statistics: Mapping[int, Statistics]) -> None:
        for setting in settings:
            self._worker.ask_envs(setting)
        self._worker.load_wrapper_statistics(statistics.get(1, {}))

    def _statistics(self) -> Mapping[int, Statistics]:
        return {1: self._worker.wrapper_statistics()} if self._worker.normalises else {}

    def flush_recording(self) -> None:
        self._worker.flush_recording()

    def resize(self, num_workers: int) -> None:
        raise OptionError("A WorkerSet with num_workers=0 cannot be resized.")

    def announce(self, policy_ids: Collection[str], mapping: CheckedMapping | None) -> Callable[[float | None], object]:
        self._local.update_league_of(self._worker, self._known, mapping, policy_ids)
        return lambda timeout_s: None

    def close(self) -> None:
        self._worker.close()
