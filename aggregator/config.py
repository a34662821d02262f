"""An aggregator's options, their defaults and their checks."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypedDict

from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS
from headrace.core import limits
from headrace.core.checks import flag, one_of, real_number, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import DEFAULT_SAMPLE_TIMEOUT_S, FleetSpec
from headrace.replay.mixer import check_ring_can_start

_WHOLE_NUMBERS = {
    "max_sample_requests_in_flight_per_worker": 1,
    "replay_buffer_num_slots": 0,
    "train_batch_size": 1,
    "rollout_fragment_length": 1,
    "broadcast_interval": 1,
    "fragments_per_request": 1,
    "max_queued_batches": 1,
    "max_worker_restarts": 0,
}
_OPTIONAL_WHOLE_NUMBERS = {"max_policy_lag": 0, "seed": 0, "replay_buffer_max_bytes": 1, "max_train_batch_size": 1}
_LIMITS = {
    "max_sample_requests_in_flight_per_worker": limits.REQUESTS_IN_FLIGHT,
    "train_batch_size": limits.STEPS,
    "rollout_fragment_length": limits.STEPS,
    "fragments_per_request": limits.FRAGMENTS_PER_REQUEST,
    "max_queued_batches": limits.QUEUED_BATCHES,
}


class _Default(int):
    """A number that the caller did not choose."""


class AggregatorOptions(TypedDict, total=False):
    """The keywords of AggregatorConfig, for a type checker."""

    max_sample_requests_in_flight_per_worker: int
    replay_proportion: float
    replay_buffer_num_slots: int
    train_batch_size: int
    rollout_fragment_length: int
    broadcast_interval: int
    seed: int | None
    worker_start_timeout_s: float
    fragments_per_request: int
    max_policy_lag: int | None
    deterministic: bool
    max_queued_batches: int
    sample_timeout_s: float
    max_worker_restarts: int
    replay_buffer_max_bytes: int | None
    compress: bool
    resume_from: str | os.PathLike[str] | None
    transport: Literal["auto", "ray"]
    resume_without: Collection[str]
    max_train_batch_size: int | None
    progress: bool


@dataclass(frozen=True)
class AggregatorConfig:
    max_sample_requests_in_flight_per_worker: int = 2
    replay_proportion: float = 0.0
    replay_buffer_num_slots: int = 0
    train_batch_size: int = 500
    rollout_fragment_length: int = _Default(50)
    broadcast_interval: int = 5
    fragments_per_request: int = 1
    max_policy_lag: int | None = None
    deterministic: bool = False
    seed: int | None = None
    max_queued_batches: int = 2
    sample_timeout_s: float = DEFAULT_SAMPLE_TIMEOUT_S
    worker_start_timeout_s: float = 300.0
    max_worker_restarts: int = _Default(DEFAULT_MAX_RESTARTS)
    replay_buffer_max_bytes: int | None = None
    compress: bool = True
    resume_from: str | os.PathLike[str] | None = None
    transport: Literal["auto", "ray"] = "auto"
    resume_without: Collection[str] = ()
    max_train_batch_size: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name, minimum in (_WHOLE_NUMBERS | _OPTIONAL_WHOLE_NUMBERS).items():
            value = getattr(self, name)
            if not isinstance(value, _Default) and (name in _WHOLE_NUMBERS or value is not None):
                object.__setattr__(self, name, whole_number(name, value, minimum, _LIMITS.get(name)))
        if self.max_train_batch_size is not None and self.max_train_batch_size < self.train_batch_size:
            raise OptionError(
                f"max_train_batch_size is {self.max_train_batch_size}, below train_batch_size, which is "
                f"{self.train_batch_size}. Lower that too."
            )
        real_number("replay_proportion", self.replay_proportion, allow_zero=True)
        real_number("sample_timeout_s", self.sample_timeout_s)
        real_number("worker_start_timeout_s", self.worker_start_timeout_s)
        one_of("transport", self.transport, ("auto", "ray"))
        flag("compress", self.compress)
        flag("progress", self.progress)
        if flag("deterministic", self.deterministic) and self.seed is None:
            raise OptionError("deterministic=True needs a seed.")
        if not isinstance(self.resume_from, str | os.PathLike | None):
            raise OptionTypeError(f"resume_from must be a path, not {self.resume_from!r}.")
        names = self.resume_without
        if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
            raise OptionTypeError(f"resume_without must be a list of names, such as ['replay'], not {names!r}.")

    @property
    def restarts_were_chosen(self) -> bool:
        return not isinstance(self.max_worker_restarts, _Default)

    def fragment_steps(self, fleet: FleetSpec) -> int:
        """As many as a fragment is expected to hold."""
        return fleet.num_envs * (fleet.unroll_length or self.rollout_fragment_length)

    @property
    def fresh_steps_per_batch(self) -> int:
        return math.ceil(self.train_batch_size / (1 + self.replay_proportion))

    def steps_per_permit(self, fleet: FleetSpec) -> int:
        """A first guess at the size of what a worker begins as one. An episode is taken to fill a batch."""
        if fleet.whole_episodes:
            return self.fresh_steps_per_batch
        if fleet.steps_as_ready and fleet.unroll_length:
            return fleet.unroll_length
        return self.fragment_steps(fleet) * self.fragments_per_request

    def steps_per_version(self, fleet: FleetSpec) -> int:
        """A first guess at the fresh steps between two broadcasts."""
        if fleet.whole_episodes:
            return self.fresh_steps_per_batch
        return self.broadcast_interval * self.fragment_steps(fleet)

    def check_step_bytes(self, step_bytes: float) -> None:
        """Refuses batches that would exhaust memory, as soon as the size of a step is known."""
        if (batch_bytes := self.train_batch_size * step_bytes) > limits.BYTES:
            raise OptionError(
                f"train_batch_size={self.train_batch_size:,} steps of {step_bytes:,.0f} bytes make a batch of "
                f"{batch_bytes / 2**30:,.0f} GiB, and the limit is {limits.BYTES // 2**30} GiB. Lower it."
            )

    def _check_request(self, fleet: FleetSpec) -> None:
        steps = self.fragment_steps(fleet) * self.fragments_per_request
        if steps > limits.STEPS or steps * fleet.step_bytes > limits.BYTES:
            raise OptionError(
                f"With fragments_per_request={self.fragments_per_request:,}, a request asks for {steps:,} steps. "
                f"The limits are {limits.STEPS:,} steps and {limits.BYTES // 2**30} GiB. Lower it."
            )

    def check_fleet(self, fleet: FleetSpec, num_aggregation_workers: int = 0) -> None:
        """Refuses what the workers and the aggregator could each accept alone."""
        asked = self.rollout_fragment_length
        if fleet.sets_unroll_length and asked != fleet.unroll_length and not isinstance(asked, _Default):
            raise OptionError(
                f"The aggregator's rollout_fragment_length is {asked}, but its WorkerSet samples unrolls of "
                f"{fleet.unroll_length}, which are not cut again. Give the option to the WorkerSet."
            )
        if self.deterministic and fleet.central_inference:
            raise OptionError("deterministic=True cannot go with inference='central', whose batches depend on timing.")
        if self.deterministic and fleet.steps_as_ready:
            raise OptionError(
                "deterministic=True cannot go with envs that are stepped as they are ready, since the batches then "
                "depend on timing. Use env_stepping='lockstep', and give an EnvPool no batch_size below its num_envs."
            )
        if num_aggregation_workers and not fleet.has_actors:
            raise OptionError("num_aggregation_workers needs remote workers, but num_workers is 0.")
        self.check_step_bytes(fleet.step_bytes)
        self._check_request(fleet)
        length = fleet.unroll_length if fleet.sets_unroll_length else None
        if length and self.max_train_batch_size is not None and self.max_train_batch_size < length:
            raise OptionError(
                f"max_train_batch_size is {self.max_train_batch_size}, so an unroll of "
                f"rollout_fragment_length={length} can never fit."
            )
        if self.replay_proportion and length:
            check_ring_can_start(self.replay_buffer_num_slots, fleet.num_envs, length, self.train_batch_size)
        elif self.replay_proportion and not self.replay_buffer_num_slots:
            raise OptionError(
                f"replay_proportion is {self.replay_proportion}, but replay_buffer_num_slots is 0. Raise it to the "
                "number of fragments that are to be kept."
            )
