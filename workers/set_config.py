"""A WorkerSet's own options, their defaults and their checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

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
        if self.address == "local" or str(self.address).startswith("ray://"):
            raise OptionError(f"address must be 'auto' or a head node's 'host:port', not {self.address!r}.")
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
        whole_number("num_inference_servers", self.num_inference_servers)
        whole_number("inference_max_batch_size", self.inference_max_batch_size)
