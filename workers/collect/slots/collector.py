"""Steps slots as they are ready, and hands over what a cutter cuts of their rows."""

import time
from collections.abc import Callable, Collection

import numpy as np

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.interfaces import NO_LEAGUE, Batch, LeagueFacts, Produced, UnderWay
from headrace.core.nest import Array
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import Collected, Order
from headrace.workers.collect.slots.batches import BatchBuilder
from headrace.workers.collect.slots.cutter import Cut, Cutter
from headrace.workers.collect.slots.episode_cutter import EpisodeCutter
from headrace.workers.collect.slots.loop import SlotLoop
from headrace.workers.collect.slots.scores import Result, as_episodes
from headrace.workers.collect.slots.seating import SoloPolicy
from headrace.workers.collect.slots.trajectories import ACTED, CUT, OBSERVED
from headrace.workers.collect.slots.unroll_cutter import UnrollCutter
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.interfaces import AsyncEnvs
from headrace.workers.league.league import League
from headrace.workers.policy_set import PolicySet

_CALL_S = 0.25
"""A call returns after this long, even if empty, so that the worker can take new weights and show that it is alive."""
_CALL_UNDER_BOUND_S = 0.05
"""The same under a lag bound. It is shorter because idle envs wait for credit, which only a new call brings."""
_PATIENCE_S = 2.0
"""With `env_timeout_s=None`, an env that has been silent for this long is stalled: no batch waits for it."""


class SlotCollector:
    """For PettingZoo envs, and for any that step at their own pace. It makes no Python object for a step.

    With `lockstep`, all envs are always ready together. With `may_wait_for_ever`, an env's silence is no fault, as with
    a simulator that has no client, and so no batch waits long for it.
    """

    def __init__(
        self,
        envs: AsyncEnvs,
        info: EnvInfo,
        policies: PolicySet,
        counters: WorkerCounters,
        info_columns: InfoColumns,
        config: WorkerConfig,
        keep_env_obs: bool,
        *,
        lockstep: bool,
        may_wait_for_ever: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._league = policies if isinstance(policies, League) else None
        seated = self._league or SoloPolicy.of(policies.policy(policies.ids[0]))
        self._loop = SlotLoop(envs, seated, counters, info_columns, config, keep_env_obs)
        kind = EpisodeCutter if config.whole_episodes else UnrollCutter
        self._cutter: Cutter = kind(self._loop, info, counters, config, lockstep)
        self._builder = BatchBuilder(self._loop, self._cutter, info, config)
        self._config = config
        self._lockstep = lockstep
        self._clock = clock
        self._lost_ids: list[int] = []
        self._may_wait_for_ever = may_wait_for_ever

    def under_way(self) -> UnderWay | None:
        return self._cutter.under_way(self._stalled())

    def abandon(self) -> None:
        self._cutter.abandon()
        self._loop.abandon()

    def collect(self, order: Order) -> Collected:
        loop, cutter = self._loop, self._cutter
        if order.mode != loop.mode:
            if len(loop.rows.with_status(ACTED, CUT)) or self._config.whole_episodes:
                self.abandon()
            loop.seating.forget_extras()
            loop.mode = order.mode
        self._lost_ids = []
        cutter.begin(order)
        if self._lockstep:
            self._play_in_lockstep(order.version)
        else:
            self._play_as_ready(order)
        return self._hand_over(cutter.cut(self._stalled()), order)

    def _play_in_lockstep(self, version: int) -> None:
        loop = self._loop
        self._receive(0)
        is_sorted = False
        while self._cutter.wants_more():
            envs = loop.table.envs[loop.waiting]
            if not is_sorted:
                order = envs.argsort(kind="stable")
                loop.waiting, envs = loop.waiting[order], envs[order]
            may_act = self._cutter.may_act(envs)
            loop.act(may_act, version)
            # Rows must repeat from run to run, so envs act in order. One that waited or was reset is out of order.
            has_ended = self._receive(0)
            is_sorted = may_act is None and not has_ended

    def _play_as_ready(self, order: Order) -> None:
        loop, cutter = self._loop, self._cutter
        call_s = _CALL_S if order.allowance.may_begin is None else _CALL_UNDER_BOUND_S
        now = self._clock()
        ends_at = now + call_s
        while cutter.wants_more():
            if len(loop.waiting):
                loop.act(cutter.may_act(loop.table.envs[loop.waiting]), order.version)
            if now >= ends_at:
                if order.may_return_empty:
                    return
                ends_at = now + call_s
            self._receive(ends_at - now)
            before = now
            now = self._clock()
            if self._may_wait_for_ever:
                loop.silent_s += now - before
                loop.silent_s[loop.table.envs[loop.waiting]] = 0

    def _receive(self, timeout_s: float) -> bool:
        """Returns whether an episode ended. If its env is ready again at once, it joins the same forward pass."""
        has_ended = False
        progress = self._loop.receive(timeout_s)
        while progress:
            for env in progress.lost:
                self._lost_ids.append(self._loop.eps_ids[env])
            self._cutter.note(progress)
            has_ended |= bool(progress.ended)
            progress = self._loop.receive(0) if progress.ended else None
        return has_ended

    def _stalled(self) -> Collection[int]:
        stalled: list[int] = (self._loop.silent_s > _PATIENCE_S).nonzero()[0].tolist()
        return stalled

    def _hand_over(self, cut: Cut, order: Order) -> Collected:
        loop = self._loop
        batch = self._builder.batch_of(cut.rows, None if self._config.whole_episodes else order.length)
        expired = None
        if len(cut.stale):
            stale_batch = self._builder.batch_of(cut.stale, self._builder.stale_length(cut.stale))
            expired = Produced(stale_batch, is_dropped=True)
        loop.free(np.concatenate([cut.rows, cut.stale]))
        unsent = loop.rows.with_status(OBSERVED, CUT)
        unsent_ids = set(np.unique(loop.rows.eps_id[unsent]).tolist())
        results, places = self._in_order(loop.scores.take(unsent_ids), batch)
        self._free_unused(unsent)
        first_open_id = min([self._cutter.first_open_id(), *unsent_ids])
        envs = np.array([result.env for result in results], np.int64)
        league = self._league_facts(batch, cut.num_dropped)
        return Collected(batch, as_episodes(results, places), league, expired, first_open_id, envs, self._lost_ids)

    def _in_order(self, results: list[Result], batch: Batch) -> tuple[list[Result], list[int]]:
        """Sorts the results as the batch's sequences are, and returns the number of the sequence in which each ends."""
        if not results:
            return [], []
        place_of: dict[int, int] = {}
        if isinstance(batch, SampleBatch):
            if batch.offsets is not None:
                last_rows = batch.episode_ends().nonzero()[0]
                places = batch.offsets.searchsorted(last_rows, "right") - 1
                place_of = dict(zip(batch["eps_id"][last_rows].tolist(), places.tolist(), strict=True))
            results = sorted(results, key=lambda result: place_of.get(result.eps_id, 0))
        elif self._config.whole_episodes:
            # The packer finds each result's item by `eps_id`. An episode without rows goes with the last item.
            with_rows = {eps_id for own in batch.values() for eps_id in np.unique(own["eps_id"]).tolist()}
            results = sorted(results, key=lambda result: (result.eps_id not in with_rows, result.eps_id))
        return results, [place_of.get(result.eps_id, 0) for result in results]

    def _free_unused(self, unsent: Array) -> None:
        loop = self._loop
        loop.seating.forget_idle_policies()
        if loop.table.unlisted:
            in_use = {*loop.rows.slot[unsent].tolist(), *loop.seating.role_of.nonzero()[0].tolist()}
            loop.table.remove(loop.table.unlisted - in_use)

    def _league_facts(self, batch: Batch, num_dropped: int) -> LeagueFacts:
        if self._league is None:
            return NO_LEAGUE
        serials = {policy_id: self._league.serials(policy_id).latest for policy_id in batch}
        frozen = batch.keys() - self._league.trained.keys()
        return LeagueFacts(serials, frozen, self._config.keep_agents_together, num_dropped)
