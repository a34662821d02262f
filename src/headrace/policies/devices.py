"""Turns the device names of one process into those of another."""

import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

_NUMBERED_GPU = re.compile(r"(cuda|gpu):(\d+)")


def for_actor(config: Mapping[str, Any], num_gpus: float) -> dict[str, Any]:
    """The config as a Ray actor that asked for `num_gpus` needs it."""
    return _renamed(config, partial(_name_in_actor, num_gpus))


def for_this_process(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, with each device that this process lacks replaced by one that it has."""
    return _renamed(config, name_here)


def as_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with its `torch.device` objects as strings, which a checkpoint can hold."""
    return _renamed(config, str)


def name_here(name: str) -> str:
    """`name` if torch has that device here, else the current device of its kind, else the CPU."""
    if name == "cpu" or importlib.util.find_spec("torch") is None:
        return name
    torch = importlib.import_module("torch")
    try:
        device = torch.device(name)
    except RuntimeError:  # It is another framework's name, such as JAX's "gpu".
        return name
    backend = vars(torch).get(device.type)
    if backend is None or not hasattr(backend, "device_count"):
        return name
    count = backend.device_count()
    if not count:
        return "cpu"
    return name if (device.index or 0) < count else str(device.type)


def _name_in_actor(num_gpus: float, name: str) -> str:
    if not num_gpus:  # Ray would not keep the actor from using the learner's GPU.
        return "cpu"
    # Ray shows an actor only its own GPUs, and numbers them from 0.
    numbered = _NUMBERED_GPU.fullmatch(name)
    if numbered and int(numbered[2]) >= math.ceil(num_gpus):
        return f"{numbered[1]}:0"
    return name


def _renamed(config: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """Devices are the config's "device", and those in the dicts within it, such as `module_kwargs`."""
    renamed = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            renamed[key] = _renamed(value, rename) if _holds_device(value) else value
        elif _is_torch_device(value):
            renamed[key] = rename(str(value))
        elif key == "device" and isinstance(value, str):
            renamed[key] = rename(value)
        elif key == "device" and type(value) is int:  # torch takes a GPU's bare number.
            name = rename(f"cuda:{value}")
            renamed[key] = value if name == f"cuda:{value}" else name
    return renamed


def _holds_device(config: Mapping[str, Any]) -> bool:
    """Within a config, "device" may mean something else, so only the name of an accelerator counts there."""
    for key, value in config.items():
        if isinstance(value, dict) and _holds_device(value):
            return True
        if _is_torch_device(value) or (key == "device" and str(value).startswith(("cuda", "gpu", "mps", "xpu"))):
            return True
    return False


def _is_torch_device(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.device)
