"""Names what holds a stream back, and what to change."""

import statistics
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

from headrace.aggregator.config import AggregatorConfig
from headrace.core.interfaces import FleetSpec
from headrace.core.process.stages import ENV_RESET, ENV_STEP, IDLE, WORKER_STAGES, WorkerTimes

# A learner that waits for less than this share of its time could not use more data.
_HARDLY_WAITS = 0.1
# Workers on the same uneven envs can differ by a factor of 2 for a while, just by chance.
_SLOW_WORKER_FACTOR = 3.0
# Among more workers, a slow one costs too little to be the bottleneck, unless the others wait for it.
_FEW_WORKERS = 8
_SHORT_OF_CORES = 0.3

_STAGE_ADVICE = {
    "packing": (
        "Workers spend {share} of their time cutting and packing fragments, or in postprocess. Raise "
        "num_envs_per_worker or rollout_fragment_length, and send small observations, such as uint8 images."
    ),
    "recording": (
        "Workers spend {share} of their time recording. Use faster storage, or record less with output_to_rows."
    ),
}


class Setup(NamedTuple):
    """The choices of a stream that decide which advice can help."""

    has_actors: bool = True
    has_own_workers: bool = False
    """Whether the workers are the user's. All of their `sample()` counts as `env_step`."""
    steps_as_ready: bool = False
    central_inference: bool = False
    has_lag_bound: bool = False

    @classmethod
    def of(cls, fleet: FleetSpec, config: AggregatorConfig) -> "Setup":
        return cls(
            has_actors=fleet.has_actors,
            has_own_workers=not (fleet.sets_unroll_length or fleet.whole_episodes),
            steps_as_ready=fleet.steps_as_ready,
            central_inference=fleet.central_inference,
            has_lag_bound=config.max_policy_lag is not None,
        )


class Verdict(NamedTuple):
    bottleneck: str
    advice: str


_TOO_EARLY = Verdict("unknown", "It is too early to tell. Take a few more batches.")


def summed(workers: Iterable[WorkerTimes]) -> WorkerTimes:
    return reduce(WorkerTimes.plus, workers, WorkerTimes())


def worker_shares(times: WorkerTimes) -> dict[str, float]:
    total_s = sum(times.seconds) or 1.0
    return {stage: seconds / total_s for stage, seconds in zip(WORKER_STAGES, times.seconds, strict=True)}


def elapsed_s(learner: Mapping[str, float]) -> float:
    """Without `decoding`, which overlaps the others."""
    return learner["broadcast"] + learner["waiting"] + learner["caller"]


def learner_shares(learner: Mapping[str, float]) -> dict[str, float]:
    total_s = elapsed_s(learner) or 1.0
    return {stage: seconds / total_s for stage, seconds in learner.items()}


def seconds_a_step(times: WorkerTimes) -> float:
    return times.work_s / max(times.steps, 1)


def diagnose(workers: Mapping[int, WorkerTimes], learner_s: Mapping[str, float], setup: Setup) -> Verdict:
    """The learner and the workers wait for each other. The side that waits less is the bottleneck."""
    if not learner_s["waiting"]:
        return _TOO_EARLY
    total = summed(workers.values())
    shares = worker_shares(total)
    learner = learner_shares(learner_s)
    # If both sides wait for most of the time, neither is to blame, but what lies between them.
    if learner["waiting"] < _HARDLY_WAITS or learner["waiting"] < min(shares["idle"], 0.5):
        return _of_learner(learner, shares, setup)
    if not workers:
        return _TOO_EARLY
    verdict = _of_workers(total, learner, setup)
    slow_worker = _slow_worker(workers)
    if slow_worker is None:
        return verdict
    if len(workers) <= _FEW_WORKERS or shares["idle"] > 0.5:
        return Verdict("slow_worker", f"{slow_worker} Look at its envs and its node, or remove it.")
    return Verdict(verdict.bottleneck, f"{verdict.advice} {slow_worker}")


def _of_learner(learner: Mapping[str, float], shares: Mapping[str, float], setup: Setup) -> Verdict:
    if learner["broadcast"] > learner["caller"]:
        return _of_weights(learner, shares)
    advice = f"The learner's own code takes {learner['caller']:.0%} of the time. Speed up its update"
    if setup.has_actors:
        return Verdict("learner", f"{advice}, or raise train_batch_size. More workers would only wait.")
    return Verdict("learner", f"{advice}, or raise num_workers above 0 to sample meanwhile.")


def _of_weights(learner: Mapping[str, float], shares: Mapping[str, float]) -> Verdict:
    advice = (
        f"Copying the weights takes {learner['broadcast']:.0%} of the learner's time and {shares['weights']:.0%} of "
        "the workers'. Raise broadcast_interval, or send only the weights that acting needs."
    )
    return Verdict("weights", advice)


def _slow_worker(workers: Mapping[int, WorkerTimes]) -> str | None:
    """A sentence on the slowest worker, if it is far slower than the others."""
    costs = {index: seconds_a_step(times) for index, times in workers.items()}
    index = max(costs, key=costs.__getitem__)
    own_cost = costs.pop(index)
    usual_cost = statistics.median(costs.values()) if costs else 0.0
    if not usual_cost or own_cost < _SLOW_WORKER_FACTOR * usual_cost:
        return None
    shares = worker_shares(workers[index])
    stage = max(WORKER_STAGES[:IDLE], key=shares.__getitem__)
    return (
        f"A step takes worker {index} {own_cost / usual_cost:,.1f} times as long as the others, most of it in {stage}."
    )


def _of_workers(total: WorkerTimes, learner: Mapping[str, float], setup: Setup) -> Verdict:
    shares = worker_shares(total)
    # Steps and resets compete with the other stages as one, since they often have one cause.
    shares["env_step"] += shares["env_reset"]
    if not setup.has_actors:
        # An inline worker is idle only while the learner runs, and the learner is not the bottleneck.
        del shares["idle"]
    stage = max(shares, key=shares.__getitem__)
    share = f"{shares[stage]:.0%}"
    if stage == "env_step":
        return _of_envs(total, setup)
    if stage == "policy":
        return Verdict(stage, f"The policy takes {share} of the workers' time. {_policy_cure(total, setup)}")
    if stage == "weights":
        return _of_weights(learner, shares)
    if stage == "idle":
        return _of_idleness(share, learner, setup)
    return Verdict(stage, _STAGE_ADVICE[stage].format(share=share))


def _policy_cure(total: WorkerTimes, setup: Setup) -> str:
    if setup.central_inference:
        return (
            "That includes the trip to its server. Raise num_envs_per_worker or num_inference_servers; "
            "a small network is faster with inference='local'."
        )
    return (
        "Raise num_envs_per_worker so that each call serves more steps, compile a torch policy, or try "
        f"inference='central' for a large one. {_on_cores(total)}"
    )


def _on_cores(total: WorkerTimes) -> str:
    starved = total.starved_s / (total.work_s or 1.0)
    if starved > _SHORT_OF_CORES:
        return f"More workers will not help: they lack a free core for {starved:.0%} of their work."
    return "Raise num_workers if there are free cores."


def _of_envs(total: WorkerTimes, setup: Setup) -> Verdict:
    shares = worker_shares(total)
    env_s = total.seconds[ENV_STEP] + total.seconds[ENV_RESET]
    # The sleep must be a large part of the envs' time, and more than all other work could account for. Time without a
    # free core is left out: on a busy machine, an env that has slept waits for a core too.
    envs_wait = total.asleep_s > max((env_s - total.starved_s) / 2, total.work_s - env_s)
    if setup.has_own_workers:
        cure = _on_cores(total)
        if envs_wait:
            cure = "It mostly waits: raise num_workers, or make it async and keep more requests in flight."
        share = shares["env_step"] + shares["env_reset"]
        return Verdict("env_step", f"Your workers' sample() takes {share:.0%} of their time. {cure}")
    cure = _env_cure(total, envs_wait, setup)
    if shares["env_reset"] > shares["env_step"]:
        return Verdict("env_reset", f"The envs' resets take {shares['env_reset']:.0%} of the workers' time. {cure}")
    return Verdict("env_step", f"The envs' steps take {shares['env_step']:.0%} of the workers' time. {cure}")


def _env_cure(total: WorkerTimes, envs_wait: bool, setup: Setup) -> str:
    if envs_wait and not setup.steps_as_ready:
        return (
            "They wait rather than compute, and in lockstep a slow or uneven env holds up the others. Give plain "
            "envs env_stepping='threads' or 'processes'."
        )
    if envs_wait and setup.has_lag_bound:
        return "The workers wait for them. Raise num_envs_per_worker, and max_policy_lag if that holds envs back."
    if envs_wait:
        return "The workers wait for them. Raise num_envs_per_worker, for as long as the envs get no slower."
    if setup.steps_as_ready:
        return f"They compute rather than wait, so try env_stepping='lockstep'. {_on_cores(total)}"
    return f"They compute: make them cheaper, or raise num_envs_per_worker of a vector env. {_on_cores(total)}"


def _of_idleness(share: str, learner: Mapping[str, float], setup: Setup) -> Verdict:
    """For workers that are idle although the learner waits."""
    if learner["decoding"] > 0.5:
        advice = (
            f"Decoding batches takes {learner['decoding']:.0%} of the time. Leave the learner's process a core, "
            "let go of each batch when you are done with it, and send smaller observations."
        )
        return Verdict("transport", advice)
    both_wait = f"Workers are idle for {share} of their time, although the learner waits."
    if setup.has_lag_bound:
        return Verdict("policy_lag", f"{both_wait} Raise max_policy_lag, which holds them back, or broadcast_interval.")
    cure = (
        "Leave the learner's process a core, and send more at a time: raise fragments_per_request, "
        "num_envs_per_worker or train_batch_size. With dozens of workers, add num_aggregation_workers."
    )
    return Verdict("transport", f"{both_wait} {cure}")
