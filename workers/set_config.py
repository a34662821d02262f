"""A WorkerSet's own options, their defaults and their checks."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from headrace.cluster.addresses import check_address
from headrace.core import limits
from headrace.core.checks import flag, one_of, real_number, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Nest


class SetOptions(TypedDict, total=False):
    """The keywords of SetConfig, for a type checker."""

    weights_fn: Callable[[], Nest] | None
    address: str | None
    num_cpus: float
    num_gpus: float
    resources: Mapping[str, float] | None
    wait_for_resources: bool
    worker_start_timeout_s: float
    rank: int | None
    world_size: int | None
    transport: Literal["auto", "ray"]
    inference: Literal["local", "central"]
    num_inference_servers: int
    inference_num_cpus: float
    inference_num_gpus: float
    inference_device: str | None
    inference_max_batch_size: int
    inference_max_wait_s: float | None
    inference_timeout_s: float


@dataclass(frozen=True)
class SetConfig:
    weights_fn: Callable[[], Nest] | None = None
    address: str | None = None
    num_cpus: float = 1
    num_gpus: float = 0
    resources: Mapping[str, float] | None = None
    wait_for_resources: bool = False
    worker_start_timeout_s: float = 300.0
    rank: int | None = None
    world_size: int | None = None
    transport: str = "auto"
    inference: str = "local"
    num_inference_servers: int = 1
    inference_num_cpus: float = 1
    inference_num_gpus: float = 0
    inference_device: str | None = None
    inference_max_batch_size: int = 1024
    inference_max_wait_s: float | None = None
    inference_timeout_s: float = 60.0

    def __post_init__(self) -> None:
        if self.weights_fn is not None and not callable(self.weights_fn):
            raise OptionTypeError(f"weights_fn must be callable, not {self.weights_fn!r}.")
        for name in ("address", "inference_device"):
            if not isinstance(getattr(self, name), str | None):
                raise OptionTypeError(f"{name} must be a string, not {getattr(self, name)!r}.")
        check_address(self.address)
        for name in ("num_cpus", "num_gpus", "inference_num_cpus", "inference_num_gpus"):
            real_number(name, getattr(self, name), allow_zero=True)
        if self.inference_max_wait_s is not None:
            real_number("inference_max_wait_s", self.inference_max_wait_s, allow_zero=True)
        for name in ("worker_start_timeout_s", "inference_timeout_s"):
            real_number(name, getattr(self, name))
        if not isinstance(self.resources, Mapping | None):
            raise OptionTypeError(f"resources must be a dict of amounts by name, not {self.resources!r}.")
        for name, amount in (self.resources or {}).items():
            real_number(f"resources[{name!r}]", amount, allow_zero=True)
        flag("wait_for_resources", self.wait_for_resources)
        one_of("transport", self.transport, ("auto", "ray"))
        one_of("inference", self.inference, ("local", "central"))
        whole_number("num_inference_servers", self.num_inference_servers, maximum=limits.ACTORS)
        whole_number("inference_max_batch_size", self.inference_max_batch_size)

    def place(self) -> tuple[int, int]:
        """The learner's rank, and how many learners there are."""
        in_environment = _from_environment("RANK"), _from_environment("WORLD_SIZE")
        found_rank, found_size = _place_in_torch() or in_environment
        rank = (found_rank or 0) if self.rank is None else whole_number("rank", self.rank, 0)
        if self.world_size is None:
            return rank, max(found_size or 1, rank + 1)
        world_size = whole_number("world_size", self.world_size)
        if self.rank is None and world_size == 1:
            return 0, 1
        if self.rank is None and found_rank is None:
            raise OptionError(
                f"world_size is {world_size}, but none of rank, torch.distributed and RANK says which learner this is."
            )
        if rank >= world_size:
            raise OptionError(f"rank is {rank}, but must be below world_size, which is {world_size}.")
        return rank, world_size


class RankCheck:
    """Notices a torch process group that is made after the stream opened, and that gives this process another rank."""

    def __init__(self, settings: SetConfig) -> None:
        self._is_given = settings.rank is not None or settings.world_size == 1
        in_torch = _place_in_torch()
        self._found = in_torch[0] if in_torch else _from_environment("RANK")

    def check(self) -> None:
        """Without `RANK` it raises on rank 0 too, which would otherwise wait for the others in its next collective."""
        if self._is_given:
            return
        in_torch = _place_in_torch()
        if in_torch and in_torch[0] != self._found:
            raise OptionError(
                f"torch.distributed says that this is rank {in_torch[0]} of {in_torch[1]}, but the stream was opened "
                "before that was known, so the ranks may share episodes, ids and recording files. Open it after "
                "init_process_group(), or pass rank and world_size. If no other rank has a stream, pass world_size=1."
            )


def _place_in_torch() -> tuple[int, int] | None:
    """The rank and world size of a process group of several ranks, or None. It does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment(name: str) -> int | None:
    """torchrun and its like set the variables, before there is a process group."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None
