"""Pickles an actor's arguments, and gives its process the learner's import path and registered envs."""

import copy
import io
import pickle
import sys
from functools import partial
from typing import NamedTuple

from ray import cloudpickle  # Ray's pickler knows object refs, and the serialisers that the user registered.

from headrace.cluster.environment import EnvironmentChanges
from headrace.cluster.hold import changes_that_ray_missed
from headrace.core.errors import OptionTypeError
from headrace.core.process.pickling import Pickled, sparing_original, uncompiled
from headrace.policies import building, cloning
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import registry


class ImportContext(NamedTuple):
    paths: list[str]
    specs: dict[str, bytes]
    environment: EnvironmentChanges

    @classmethod
    def here(cls) -> "ImportContext":
        return cls(list(sys.path), registry.pickled_specs(dumps), changes_that_ray_missed())

    def install(self) -> None:
        self.environment.apply()
        sys.path += [path for path in self.paths if path not in sys.path]
        registry.install(self.specs)


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> object:  # type: ignore[override]
        return uncompiled(value) or sparing_original(value, super().reducer_override(value))  # type: ignore[no-untyped-call]


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


def writable_argument(value: object) -> Pickled:
    """An actor's argument whose arrays arrive as writable as they were. Ray would send read-only views."""
    return Pickled(partial(dumps, value))


def dumps_or_refuse(value: object) -> bytes:
    try:
        return dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise OptionTypeError(f"Another process needs a copy of this, but it cannot be pickled: {error}") from error


def pickled_now(value: object) -> Pickled:
    """As `writable_argument`, but later changes to the value do not reach it."""
    pickled = dumps_or_refuse(value)
    return Pickled(lambda: pickled)


class LoadedAfterImports(NamedTuple):
    """An actor's argument that is loaded, as `value`, once the import context is in place."""

    import_context: ImportContext
    value: object

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.import_context, dumps(self.value))


def config_for_actor(import_context: ImportContext, config: WorkerConfig) -> LoadedAfterImports:
    policy = config.policy
    if building.is_instance(policy):  # Ray's pickler takes no TorchScript, and no DDP wrapper.
        config = copy.copy(config)
        vars(config)["policy"] = Pickled(partial(cloning.pickled, policy))
    return LoadedAfterImports(import_context, config)


def _arrive(import_context: ImportContext, pickled: bytes) -> object:
    import_context.install()
    return pickle.loads(pickled)
