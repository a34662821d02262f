"""The profile: what the clocks of a stream's workers and learner add up to."""

from collections.abc import Iterable, Mapping

from headrace.aggregator.profiling.advice import (
    Setup,
    diagnose,
    elapsed_s,
    learner_shares,
    seconds_a_step,
    summed,
    worker_shares,
)
from headrace.core.process.stages import (
    CALLER,
    DECODING,
    IDLE,
    LEARNER_STAGES,
    WORKER_STAGES,
    StageClock,
    WorkerTimes,
)

_MOST_ROWS = 8


class Profile:
    """The seconds that a stream has spent in each stage, as `SampleStream.profile` gives them. It prints as a table.

    A worker is in one of these stages at any time:

    - `env_step`: stepping envs, or waiting for their steps. For a worker of your own, all of `sample()`.
    - `env_reset`: the same for resets. A vector env that resets its envs by itself does so within `env_step`.
    - `policy`: the policy and its connectors; with central inference, the round trip to the server.
    - `weights`: fetching and loading weights.
    - `packing`: cutting and compressing fragments, and `postprocess`.
    - `recording`: handing steps to the recorder, and waiting for storage.
    - `idle`: sending an answer, and waiting for the next request.

    The learner's time counts from its first batch. It is the sum of the last three of these:

    - `decoding`: making train batches of fragments. This overlaps the other three.
    - `broadcast`: copying the weights.
    - `waiting`: waiting for a batch.
    - `caller`: your own code.

    Attributes:
        workers: By worker index, the seconds of each stage up to that worker's latest answer, less 0.1 s at most. A
            replacement adds to its predecessor's.
        learner: The seconds of each of the learner's stages.
        bottleneck: "learner", "env_step", "env_reset", "policy", "weights", "packing", "recording", "slow_worker",
            "policy_lag" or "transport". It is "unknown" before the second batch.
        advice: One line on the bottleneck, and on what to change.
    """

    def __init__(self, workers: Mapping[int, WorkerTimes], learner: Mapping[str, float], setup: Setup) -> None:
        self._times = dict(sorted(workers.items()))
        self._setup = setup
        self.workers = {index: dict(zip(WORKER_STAGES, own.seconds, strict=True)) for index, own in self._times.items()}
        self.learner = dict(learner)
        self.bottleneck, self.advice = diagnose(self._times, learner, setup)

    def since(self, earlier: "Profile") -> "Profile":
        """The profile of only the time after an earlier one of the same stream, such as one taken after a warm-up."""
        before = earlier._times  # noqa: SLF001
        workers = {
            index: times.plus(before.get(index, WorkerTimes()), -1)
            for index, times in self._times.items()
            if times != before.get(index)
        }
        learner = {stage: seconds - earlier.learner[stage] for stage, seconds in self.learner.items()}
        return Profile(workers, learner, self._setup)

    def __repr__(self) -> str:
        lines = [_row("", "seconds", {stage: stage for stage in WORKER_STAGES})]
        shown = sorted(self._times, key=lambda index: -seconds_a_step(self._times[index]))[:_MOST_ROWS]
        rows = {f"worker {index}": self._times[index] for index in sorted(shown)}
        if len(shown) < len(self._times):
            rows[f"all {len(self._times)}"] = summed(self._times.values())
        for name, times in rows.items():
            lines.append(_row(name, f"{sum(times.seconds):,.1f}", _percentages(worker_shares(times))))
        lines.append(_row("", "", {stage: stage for stage in LEARNER_STAGES}))
        lines.append(_row("learner", f"{elapsed_s(self.learner):,.1f}", _percentages(learner_shares(self.learner))))
        lines.append(f"Bottleneck: {self.bottleneck}. {self.advice}")
        return "\n".join(lines)


def _percentages(shares: Mapping[str, float]) -> dict[str, str]:
    return {stage: f"{share:.0%}" for stage, share in shares.items()}


def _row(name: str, seconds: str, cells: Mapping[str, str]) -> str:
    """Each cell is as wide as the name of its stage, and a worker's row fits 80 columns."""
    head = f"{name} {seconds.rjust(15 - len(name))}"
    return "  ".join([head, *(cell.rjust(len(stage)) for stage, cell in cells.items())])


class Profiler:
    """Holds the learner's two clocks, and adds up the times that the workers report.

    One thread at a time may change it. Any may read it meanwhile, since a value is only ever replaced whole.
    """

    def __init__(self, setup: Setup) -> None:
        self.caller = StageClock(CALLER)
        self.decoder = StageClock(IDLE)
        self.has_seen_batch = False
        self._setup = setup
        self._workers: dict[int, WorkerTimes] = {}
        self._total = WorkerTimes()
        self._at_first_batch: list[float] | None = None
        self._at_close: list[float] | None = None

    def note_workers(self, news: Iterable[tuple[int, WorkerTimes]]) -> None:
        for index, times in news:
            self._workers[index] = times.plus(self._workers.get(index, WorkerTimes()))
            self._total = times.plus(self._total)

    def note_first_batch(self) -> None:
        """The learner's time counts from the first batch, so that the wait for Ray's start does not sway the advice."""
        self._at_first_batch = self._read_clocks()
        self.has_seen_batch = True

    def close(self) -> None:
        self._at_close = self._read_clocks()

    def _read_clocks(self) -> list[float]:
        """In the order of LEARNER_STAGES."""
        seconds = self.caller.seconds()[DECODING:]
        seconds[0] = self.decoder.seconds()[DECODING]
        return seconds

    def _learner(self) -> dict[str, float]:
        if self._at_first_batch is None:
            return dict.fromkeys(LEARNER_STAGES, 0.0)
        readings = zip(LEARNER_STAGES, self._at_close or self._read_clocks(), self._at_first_batch, strict=True)
        return {stage: now - first for stage, now, first in readings}

    def profile(self) -> Profile:
        return Profile(self._workers.copy(), self._learner(), self._setup)

    def stats(self) -> dict[str, float]:
        workers = worker_shares(self._total)
        return {
            "learner_broadcast_fraction": learner_shares(self._learner())["broadcast"],
            "worker_env_fraction": workers["env_step"] + workers["env_reset"],
            "worker_policy_fraction": workers["policy"],
            "worker_weights_fraction": workers["weights"],
            "worker_idle_fraction": workers["idle"],
        }
