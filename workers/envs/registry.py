"""Carries the envs that are registered with Gymnasium to another process."""

import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from headrace.core.errors import OptionError


def pickled_specs(dumps: Callable[[object], bytes]) -> dict[str, bytes]:
    """Pickles each spec by itself, since one that cannot be pickled matters only to a process that makes that env."""
    return {name: _pickled_spec(spec, dumps) for name, spec in list(gymnasium.registry.items())}


def _pickled_spec(spec: EnvSpec, dumps: Callable[[object], bytes]) -> bytes:
    """Includes what the entry points name in `__main__`, since the other process has another `__main__`."""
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


def _loaded(pickled: bytes) -> EnvSpec:
    loaded: tuple[EnvSpec, dict[str, object]] = pickle.loads(pickled)
    spec, of_script = loaded
    vars(sys.modules["__main__"]).update(of_script)
    return spec


def _allow_overriding() -> None:
    """Making an env may import the package that registered it, which then does so again."""
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")


def install(specs: Mapping[str, bytes]) -> None:
    _allow_overriding()
    for name, pickled in specs.items():
        try:
            gymnasium.registry[name] = _loaded(pickled)
        except Exception as error:
            gymnasium.registry.setdefault(name, _unavailable(name, error))


class _LazySpec(EnvSpec):
    """Knows only its name until it is asked for more, and then turns into the real spec."""

    def __init__(self, name: str, pickled: bytes) -> None:
        self.id = name
        self.namespace, self.name, self.version = parse_env_id(name)
        self.pickled = pickled

    def __getattribute__(self, attribute: str) -> Any:
        if attribute not in ("id", "namespace", "name", "version"):
            try:
                spec = _loaded(object.__getattribute__(self, "pickled"))
            except Exception as error:
                spec = _unavailable(self.id, error)
            self.__dict__ = vars(spec)
            self.__class__ = type(spec)  # type: ignore[assignment]
        return object.__getattribute__(self, attribute)


def install_lazily(specs: Mapping[str, bytes]) -> None:
    """For a process that makes one env. Loading all the specs would import whatever any of them refers to."""
    _allow_overriding()
    gymnasium.registry.update({name: _LazySpec(name, pickled) for name, pickled in specs.items()})


def load_spec_of(env: object) -> None:
    """Loads the lazy spec of an id. The id itself arrives as a spec without the objects that it names in `__main__`."""
    if isinstance(env, EnvSpec) and env.id in gymnasium.registry:
        vars(gymnasium.registry[env.id])
