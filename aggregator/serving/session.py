"""One worker's service to one aggregator: it loads weights, samples and packs."""

import math
import traceback
from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import Ask, Credit
from headrace.aggregator.serving.packing import Packer
from headrace.core.errors import EnvFaultError, WorkerError
from headrace.core.interfaces import Allowance, Produced, Producer, ProducerOwner, Snapshot, WeightsReader, Worker
from headrace.core.process.event_loop import EventLoop
from headrace.core.process.stages import ENV_STEP, IDLE, LONG_IDLE_S, PACKING, RUNNING_CLOCK, WEIGHTS, WorkerClock
from headrace.core.report import Failure, Report
from headrace.core.user_worker import UserProducer

_STORAGE_TICK_S = 0.05
_LONGEST_EMPTY_WAIT_S = 0.2
_UNBOUNDED = Allowance()


class WorkerStart(NamedTuple):
    """Where a worker takes up its work."""

    worker_index: int
    run: int
    timestep: int


class StreamPosition(NamedTuple):
    """How far a stream has come: how often it was resumed, and its workers' timesteps."""

    run: int
    timesteps: Mapping[int, int]
    """By worker index. It is the ledger's own dict, so it stays current."""

    def start_of(self, worker_index: int) -> WorkerStart:
        """A replacement goes on from its predecessor's timestep, and any other new worker from the highest."""
        timestep = self.timesteps.get(worker_index) or max(self.timesteps.values(), default=0)
        return WorkerStart(worker_index, self.run, timestep)


class WorkerSession:
    """Answers requests in the worker's process, whichever way they have come."""

    def __init__(self, worker: Worker | ProducerOwner, name: str, config: AggregatorConfig, start: WorkerStart) -> None:
        self.name = name
        self.made_by_headrace = isinstance(worker, ProducerOwner)
        """False for an actor that the user started."""
        self.weights: WeightsReader | None = None
        """Where it looks for newer weights before each fragment. Without one, the requests bring them."""
        self.error: Exception | None = None
        """The cause of the last failure."""
        self.clock = WorkerClock()
        self._index = start.worker_index
        self._loop = EventLoop()
        self._producer: Producer
        if isinstance(worker, ProducerOwner):
            self._producer = worker.as_producer()
        else:
            self._producer = UserProducer(worker, self._loop, config.sample_timeout_s)
        self._version = -1
        self._stage = ""
        """What it is doing, for the message of a failure."""
        self._fragments_per_request = config.fragments_per_request
        # An answer without a fragment would change the order of a deterministic run.
        self._storage_wait_s = config.sample_timeout_s / 2 if config.deterministic else _STORAGE_TICK_S
        self._longest_empty_wait_s = math.inf if config.deterministic else _LONGEST_EMPTY_WAIT_S
        self._packer = Packer(name, config.rollout_fragment_length, config.compress, self._index)
        self._producer.begin(start.run, start.timestep)
        under_way = self._producer.under_way()
        self.takes_credit = under_way is not None
        """Whether the worker goes on with episodes or calls from one request to the next."""
        self._credit = None
        if under_way and config.max_policy_lag is not None:
            self._credit = Credit(config.fresh_steps_per_batch, under_way)

    def serve(self, report: Report, brought: Snapshot | None, ask: Ask) -> Report:
        """Adds the answer to one request to `report`, and returns that. `brought` are the request's weights."""
        report.heard_from.append(self.name)
        if self._credit and ask.grant is not None:
            self._credit.add(ask.grant)
        # The timing is inline, since each call here would cost small fragments half a percent.
        stage_log = self.clock.log
        began_at = perf_counter()
        if began_at - stage_log[-1] > LONG_IDLE_S:
            self.clock.note_long_idle()
        stage_log.extend((WEIGHTS, began_at))
        clock_token = self.made_by_headrace and RUNNING_CLOCK.set(self.clock)
        try:
            for number in range(self._fragments_per_request):
                if number:
                    self.clock.switch(WEIGHTS)
                self._stage = "recording"
                if outage := self._producer.wait_for_storage(self._storage_wait_s):
                    report.recording[self.name] = outage
                    self._settle_credit(report, has_sampled=False)
                    break
                self._load_weights(report, brought, ask)
                has_sampled = self._sample(report, ask)
                # The waits of a worker whose envs are slow must not add up to `sample_timeout_s`.
                if not has_sampled and perf_counter() - began_at > self._longest_empty_wait_s:
                    break
        except Exception as error:
            self.error = error
            is_final = isinstance(error, WorkerError) and not isinstance(error, EnvFaultError)
            restart_may_help = self._stage in ("sample", "fetching the weights") and not is_final
            reason = f"failed in {self._stage}:\n{traceback.format_exc()}"
            fatal = not (self.made_by_headrace and restart_may_help)
            report.failures.append(Failure(self.name, reason, fatal, alive=True))
        finally:
            stage_log.extend((IDLE, perf_counter()))
            if clock_token:
                RUNNING_CLOCK.reset(clock_token)
        if stage_log[-1] >= self.clock.report_at:
            report.times += ((self._index, self.clock.report()),)
        return report

    def _load_weights(self, report: Report, brought: Snapshot | None, ask: Ask) -> None:
        self._stage = "fetching the weights"
        newer = self.weights.newer_than(self._version, ask.oldest_useful) if self.weights else brought
        if newer and newer.version > self._version:
            parts = {key: part.content.load(writable=self.made_by_headrace) for key, part in newer.parts.items()}
            self._stage = "set_weights"
            self._producer.load(parts, newer.version)
            self._version = newer.version
            report.count("num_weight_syncs", bool(parts))

    def _sample(self, report: Report, ask: Ask) -> bool:
        """Returns whether the worker gave any step."""
        self._stage = "sample"
        allowance = _UNBOUNDED
        if ask.grant is not None:
            allowance = Allowance(ask.oldest_useful, self._credit.permits if self._credit else None)
        self.clock.log.extend((ENV_STEP, perf_counter()))
        all_produced = self._producer.produce(allowance)
        self.clock.log.extend((PACKING, perf_counter()))
        self._stage = "packing its fragment"
        has_sampled = False
        for produced in all_produced:
            self._add(report, produced)
            has_sampled = has_sampled or produced.batch.count > 0
        self._settle_credit(report, has_sampled)
        return has_sampled

    def _settle_credit(self, report: Report, has_sampled: bool) -> None:
        if self._credit and (under_way := self._producer.under_way()):
            report.outstanding = self._credit.settle(under_way, has_sampled)

    def _add(self, report: Report, produced: Produced) -> None:
        episodes = produced.episodes
        if episodes is not None:
            episodes.table["worker_index"] = self._index
        fragment = None
        dropped = produced.league.num_dropped
        if produced.is_dropped:
            dropped += produced.batch.count
        else:
            version = self._version if produced.version is None else produced.version
            fragment = self._packer.pack(produced.batch, version, episodes, produced.league)
            report.recording[self.name] = produced.recording_buffer_size
        steps = fragment.steps if fragment else 0
        self.clock.steps += steps + dropped
        report.count("num_steps_sampled", steps + dropped)
        if dropped:
            report.count("num_steps_dropped", dropped)
        if fragment:
            report.fragments.append(fragment)
        elif episodes is not None:  # There is no fragment to carry the episodes.
            report.episodes.append(episodes)
        if produced.timestep:
            report.timesteps[self._index] = produced.timestep
        if produced.unseen_info_keys is not None:
            num_episodes = 0 if episodes is None else len(episodes.table)
            report.unseen_info_keys.append((produced.unseen_info_keys, num_episodes, steps))
        if produced.connector_updates:
            report.connector_updates.append(produced.connector_updates)

    def close(self) -> None:
        self._loop.close()
        if self.weights:
            self.weights.close()
