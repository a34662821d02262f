"""Gives a worker's process what the user's code finds in the learner's: its import path and its registered envs."""

import copy
import io
import pickle
import sys
import warnings
from functools import partial
from typing import NamedTuple, NoReturn

import gymnasium
from gymnasium.envs.registration import EnvSpec
from ray import cloudpickle  # Ray's own knows object refs, and the serialisers that the user registered.

from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.pickling import Pickled, sparing_original, uncompiled
from headrace.policies import building, copies
from headrace.workers.config import WorkerConfig


class Surroundings(NamedTuple):
    paths: list[str]
    specs: dict[str, bytes]
    """Each on its own, since an env that cannot travel matters only to a worker that makes it."""

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(list(sys.path), {name: _pickled_spec(spec) for name, spec in list(gymnasium.registry.items())})

    def install(self) -> None:
        sys.path += [path for path in self.paths if path not in sys.path]
        # Making one of these may import the package that registered it, which then does so again.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for name, pickled in self.specs.items():
            try:
                gymnasium.registry[name], of_script = pickle.loads(pickled)
                vars(sys.modules["__main__"]).update(of_script)
            except Exception as error:
                gymnasium.registry.setdefault(name, _unavailable(name, error))


def _pickled_spec(spec: EnvSpec) -> bytes:
    """With what its entry points name in the script, since a worker's `__main__` is Ray's."""
    points = [spec.entry_point, spec.vector_entry_point, *(each.entry_point for each in spec.additional_wrappers)]
    names = [point.partition(":")[2] for point in points if isinstance(point, str) and point.startswith("__main__:")]
    try:
        return dumps((spec, {name: getattr(sys.modules["__main__"], name) for name in names}))
    except Exception as error:
        return dumps((_unavailable(spec.id, error), {}))


def _unavailable(name: str, error: Exception) -> EnvSpec:
    message = (
        f"The env {name!r} is registered in the learner's process, but could not be sent to a worker: {error!r}. "
        "Register it in a module that workers can import, and import that inside the callable that makes the env."
    )
    return EnvSpec(name, partial(_refuse, message))


def _refuse(message: str, **kwargs: object) -> NoReturn:
    raise OptionError(message)


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> object:  # type: ignore[override]
        return uncompiled(value) or sparing_original(value, super().reducer_override(value))  # type: ignore[no-untyped-call]


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


def sealed(value: object) -> Pickled:
    """An actor's argument whose arrays arrive as writable as they were. Ray would send read-only views."""
    return Pickled(partial(dumps, value))


def as_of_now(value: object) -> Pickled:
    """As `sealed`, but later changes to the value do not reach it."""
    try:
        pickled = dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise OptionTypeError(f"Another process needs a copy of this, but it cannot be pickled: {error}") from error
    return Pickled(lambda: pickled)


class Shipped(NamedTuple):
    """An actor's argument that is loaded, as `value`, once the surroundings are in place."""

    surroundings: Surroundings
    value: object

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.surroundings, dumps(self.value))


def shipped_config(surroundings: Surroundings, config: WorkerConfig) -> Shipped:
    if building.is_instance(policy := config.policy):  # Ray's pickler takes no TorchScript, and no DDP wrapper.
        config = copy.copy(config)
        vars(config)["policy"] = Pickled(partial(copies.pickled, policy))
    return Shipped(surroundings, config)


def _arrive(surroundings: Surroundings, pickled: bytes) -> object:
    surroundings.install()
    return pickle.loads(pickled)
