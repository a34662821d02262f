"""Calls the methods of a worker's envs, and sets their attributes."""

import copy
import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from headrace.core.errors import OptionError, OptionTypeError
from headrace.workers.envs.vector.layers import Vector, users_env
from headrace.workers.envs.wrapper_statistics import Normalisers

_WORKERS_OWN = ("reset", "step", "close")
_ABSENT = object()


class Call(NamedTuple):
    name: str
    args: Sequence[object]
    kwargs: Mapping[str, object]


class Setting(NamedTuple):
    name: str
    value: object
    """A list or tuple has an entry for each env of `num_workers` workers."""
    num_workers: int
    setting_id: int
    """Tells it from the WorkerSet's other settings, for an `Undo`."""
    resumed: bool = False
    """Whether it comes from a saved state, and not from a call of `set_attr`."""
    create: bool = True
    """Whether an env that lacks the attribute gets it. A later worker's env may lack it until its first reset."""

    @property
    def values_per_worker(self) -> int:
        """0 if all envs get the same value."""
        return len(self.value) // self.num_workers if isinstance(self.value, list | tuple) else 0

    def share(self, worker_index: int, num_envs: int) -> Sequence[object]:
        """The values for one worker's envs. Workers beyond `num_workers` take the earlier workers' in turn."""
        if not isinstance(self.value, list | tuple):
            return [self.value] * num_envs
        total = self.num_workers * num_envs
        if len(self.value) != total:
            raise OptionError(
                f"set_attr({self.name!r}) takes a list or tuple for one value an env, but got {len(self.value)} for "
                f"{total} envs. To give each env this one, pass [value] * {total}."
            )
        first = max(worker_index - 1, 0) % self.num_workers * num_envs
        return self.value[first : first + num_envs]


class Undo(NamedTuple):
    """Takes back the Setting of this name and id, from those envs that accepted it."""

    name: str
    setting_id: int


EnvRequest: TypeAlias = Call | Setting | Undo


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise OptionTypeError(f"name must be that of an env's attribute, not {name!r}.")
    if name in _WORKERS_OWN:
        raise OptionError(f"Only the worker may use an env's {name}(), or its rows would no longer follow each other.")


@contextmanager
def explaining_resumed(request: EnvRequest) -> Iterator[None]:
    """The user did not ask for a setting that comes from a saved state, so its error must say where it is from."""
    try:
        yield
    except Exception as error:
        if isinstance(request, Setting) and request.resumed:
            raise OptionError(
                f"The env refused the {request.name!r} that resume_from holds: {error!r}. To go on without it, "
                f"pass resume_without=[{request.name!r}]."
            ) from error
        raise


class EnvAccess:
    """Sees through wrappers. A vector env other than Gymnasium's two counts as one env, as does a vector wrapper.

    `singles` are the plain or PettingZoo envs in this process, and `vector` is any vector env around them.
    """

    def __init__(self, singles: Sequence[object], vector: Vector | None = None) -> None:
        vector_layers = [] if vector is None else list(_all_layers(users_env(vector)))
        core = vector_layers[-1] if vector_layers else None
        self._async = core if isinstance(core, AsyncVectorEnv) else None
        self._envs = list(singles) or vector_layers[:1]
        self._vector_wrappers = vector_layers[:-1] if singles or self._async else []
        self._undoing: dict[str, tuple[int, ExitStack]] = {}
        """For each attribute, the id of its last setting, and what takes that back."""
        self.normalisers = Normalisers(vector_layers, [list(_all_layers(env)) for env in singles], self._async)

    def serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        """What each env answers to a call. A setting gives the values of `worker_index`."""
        with explaining_resumed(request):
            return self._serve(request, worker_index)

    def _serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        if isinstance(request, Undo):
            setting_id, undoing = self._undoing.pop(request.name, (None, ExitStack()))
            if setting_id == request.setting_id:
                undoing.close()
            return []
        holders = self._vector_wrapper_with(request.name)
        if self._async and not holders:
            return self._serve_async(self._async, request, worker_index)
        holders = holders or [_holder(env, request.name) for env in self._envs]
        if isinstance(request, Call):
            return [_call(getattr(holder, request.name), request) for holder in holders]
        if not request.create:
            for holder in holders:
                if not (_has(holder, request.name) or hasattr(holder, request.name)):
                    _refuse_missing(request.name, dir(holder))
        values = request.share(worker_index, len(holders))
        undoing = self._new_undoing(request)
        for holder, value in zip(holders, values, strict=True):
            restore = _restorer(holder, request.name)
            setattr(holder, request.name, copy.deepcopy(value))
            undoing.callback(restore)
        return []

    def _new_undoing(self, setting: Setting) -> ExitStack:
        undoing = ExitStack()
        self._undoing[setting.name] = setting.setting_id, undoing
        return undoing

    def _vector_wrapper_with(self, name: str) -> list[object]:
        """The outermost vector wrapper with the attribute, unless the envs have it too, as they do `render`."""
        found = [layer for layer in self._vector_wrappers if _has(layer, name)][:1]
        if found and self._async:
            return [] if any(self._async.call("has_wrapper_attr", name)) else found
        return [] if found and any(_has(_holder(env, name), name) for env in self._envs) else found

    def _serve_async(self, vector: AsyncVectorEnv, request: Call | Setting, worker_index: int) -> list[object]:
        had = list(vector.call("has_wrapper_attr", request.name))
        if isinstance(request, Setting):
            if not (request.create or all(had)):
                _refuse_missing(request.name, [])
            values = list(request.share(worker_index, vector.num_envs))
            # The earlier values are not fetched, since one that cannot be pickled would end its env's process.
            self._new_undoing(request).callback(_cannot_restore, "they are in an AsyncVectorEnv")
            vector.set_attr(request.name, values)
            return []
        if not all(had):  # Asking for a missing attribute would end the env's process.
            raise AttributeError(f"The env has no attribute {request.name!r}.")
        return list(vector.call(request.name, *request.args, **request.kwargs))


def _refuse_missing(name: str, known: Sequence[str]) -> NoReturn:
    guesses = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
    raise OptionError(f"The env has no attribute {name!r}.{hint} To make a new one, give set_attr create=True.")


def _call(found: object, call: Call) -> object:
    args, kwargs = copy.deepcopy((call.args, call.kwargs))
    return copy.deepcopy(found(*args, **kwargs) if callable(found) else found)


def _restorer(holder: object, name: str) -> Callable[[], object]:
    """What gives the attribute its present value again, or removes it if there is none."""
    try:
        value = getattr(holder, name)
    except Exception as error:  # A property may have a setter that works, and a getter that does not yet.
        return partial(_cannot_restore, repr(error)) if _has(holder, name) else partial(delattr, holder, name)
    if isinstance(value, np.ndarray | list | dict) and isinstance(inspect.getattr_static(holder, name, None), property):
        value = copy.copy(value)  # The setter may write into it.
    return partial(setattr, holder, name, value)


def _cannot_restore(reason: str) -> NoReturn:
    raise OptionError(f"The envs' earlier values could not be read: {reason}.")


def _has(layer: object, name: str) -> bool:
    return inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT


def _all_layers(env: object) -> Iterator[object]:
    """From the outermost wrapper to `env.unwrapped`, through wrappers of any library, such as PettingZoo's."""
    core = getattr(env, "unwrapped", env)
    while env is not None and env is not core:
        yield env
        inside = getattr(env, "__dict__", {})
        env = inside.get("env", inside.get("aec_env"))
    yield core


def _holder(env: object, name: str) -> object:
    """The outermost layer that has the attribute itself, else the env within them all."""
    *wrappers, core = _all_layers(env)
    return next((layer for layer in wrappers if _has(layer, name)), core)
