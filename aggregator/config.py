"""An aggregator's options, their defaults and their checks."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypedDict, TypeVar

from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS
from headrace.core import limits
from headrace.core.checks import flag, one_of, real_number, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import DEFAULT_SAMPLE_TIMEOUT_S, FleetSpec
from headrace.replay.mixer import check_ring_can_start

T = TypeVar("T")


class AggregatorKeywords(TypedDict, total=False):
    """The keyword-only fields of AggregatorConfig, for a type checker. A new option goes here and there."""

    fragments_per_request: int
    max_policy_lag: int | None
    deterministic: bool
    seed: int | None
    max_queued_batches: int
    sample_timeout_s: float
    worker_start_timeout_s: float
    max_worker_restarts: int
    replay_buffer_max_bytes: int | None
    compress: bool
    resume_from: str | os.PathLike[str] | None
    transport: Literal["auto", "ray"]
    resume_without: Collection[str]
    max_train_batch_size: int | None
    progress: bool


class AggregatorOptions(AggregatorKeywords, total=False):
    """Adds the six options that an aggregator also takes by position."""

    max_sample_requests_in_flight_per_worker: int
    replay_proportion: float
    replay_buffer_num_slots: int
    train_batch_size: int
    rollout_fragment_length: int
    broadcast_interval: int


class _Default(int):
    """A number that the caller did not choose."""


def _option(default: T, check: Callable[..., object], **bounds: Any) -> T:
    """A field whose value is `check(name, value, **bounds)`. If its default is None, then None needs no check."""
    return field(default=default, metadata={"check": check, "bounds": bounds})


def _path(name: str, value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        raise OptionTypeError(f"{name} must be a path, not {value!r}.")
    return value


def _names(name: str, value: object) -> object:
    if isinstance(value, str) or not isinstance(value, Collection) or not all(isinstance(one, str) for one in value):
        raise OptionTypeError(f"{name} must be a list of names, such as ['replay'], not {value!r}.")
    return value


@dataclass(frozen=True)
class AggregatorConfig:
    """Each option with its default and its check. Workers get a copy, so the values must be picklable."""

    max_sample_requests_in_flight_per_worker: int = _option(2, whole_number, maximum=limits.REQUESTS_IN_FLIGHT)
    replay_proportion: float = _option(0.0, real_number, allow_zero=True)
    replay_buffer_num_slots: int = _option(0, whole_number, minimum=0)
    train_batch_size: int = _option(500, whole_number, maximum=limits.STEPS)
    rollout_fragment_length: int = _option(_Default(50), whole_number, maximum=limits.STEPS)
    broadcast_interval: int = _option(5, whole_number)
    _: KW_ONLY
    fragments_per_request: int = _option(1, whole_number, maximum=limits.FRAGMENTS_PER_REQUEST)
    max_policy_lag: int | None = _option(None, whole_number, minimum=0)
    deterministic: bool = _option(False, flag)
    seed: int | None = _option(None, whole_number, minimum=0)
    max_queued_batches: int = _option(2, whole_number, maximum=limits.QUEUED_BATCHES)
    sample_timeout_s: float = _option(DEFAULT_SAMPLE_TIMEOUT_S, real_number)
    worker_start_timeout_s: float = _option(300.0, real_number)
    max_worker_restarts: int = _option(_Default(DEFAULT_MAX_RESTARTS), whole_number, minimum=0)
    replay_buffer_max_bytes: int | None = _option(None, whole_number)
    compress: bool = _option(True, flag)
    resume_from: str | os.PathLike[str] | None = _option(None, _path)  # noqa: RUF009
    transport: Literal["auto", "ray"] = _option("auto", one_of, choices=("auto", "ray"))
    resume_without: Collection[str] = _option((), _names)
    max_train_batch_size: int | None = _option(None, whole_number)
    progress: bool = _option(False, flag)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_unset = isinstance(value, _Default) or (value is None and option.default is None)
            if option.metadata and not is_unset:
                checked = option.metadata["check"](option.name, value, **option.metadata["bounds"])
                object.__setattr__(self, option.name, checked)
        if self.max_train_batch_size is not None and self.max_train_batch_size < self.train_batch_size:
            raise OptionError(
                f"max_train_batch_size is {self.max_train_batch_size}, below train_batch_size, which is "
                f"{self.train_batch_size}. Lower that too."
            )
        if self.deterministic and self.seed is None:
            raise OptionError("deterministic=True needs a seed.")

    @property
    def restarts_were_chosen(self) -> bool:
        return not isinstance(self.max_worker_restarts, _Default)

    def fragment_steps(self, fleet: FleetSpec) -> int:
        """The steps that a fragment is expected to hold."""
        return fleet.num_envs * (fleet.unroll_length or self.rollout_fragment_length)

    @property
    def fresh_steps_per_batch(self) -> int:
        return math.ceil(self.train_batch_size / (1 + self.replay_proportion))

    def steps_per_permit(self, fleet: FleetSpec) -> int:
        """A first guess at the steps in what a worker begins as a unit. An episode is assumed to fill a batch."""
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
        batch_bytes = self.train_batch_size * step_bytes
        if batch_bytes > limits.BYTES:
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
        """Refuses options of the aggregator that cannot work with these workers."""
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
                f"replay_proportion is {self.replay_proportion:g}, but replay_buffer_num_slots is 0. Raise it to the "
                "number of fragments that are to be kept."
            )
