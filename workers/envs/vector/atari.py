"""Keeps the points that ALE's vector env would clip away before anything could add them up.

ALE clips in C++ and does not say how it was set up, so Headrace replaces ALE's interface while the env is being made.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest

_INSTEAD = (
    "Leave it out, and cut the returns in the learner where info_keys={'lives': 0} falls. Or use EnvPool's "
    "episodic_life=True, or an EpisodicLifeEnv wrapper around each single env."
)
_REFUSED = {
    "episodic_life": "starts a new game at each lost life, so no game is played out and no score is a game's.",
    "life_loss_info": "flags an end without a reset or a last observation, so the rows around it would be wrong.",
}


class UnclippedInterface:
    """Stands for ALE's `ALEVectorInterface`, and clips the rewards itself. `points` are the last step's, unclipped."""

    def __init__(self, make: Callable[..., Any], *args: object, **options: object) -> None:
        for name, problem in _REFUSED.items():
            if options.get(name):
                raise OptionError(f"With {name}=True, ALE's vector env {problem} {_INSTEAD}")
        self._clips = bool(options.get("reward_clipping", True))
        self._interface = make(*args, **options | {"reward_clipping": False})
        self.send = self._interface.send
        self.points: Array = np.zeros(0)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_interface"), name)

    def recv(self) -> Nest:
        obs, self.points, *rest = self._interface.recv()
        rewards = np.sign(self.points) if self._clips else self.points.copy()
        return obs, rewards, *rest


@contextmanager
def keeping_points() -> Iterator[None]:
    """Each ALE vector env that is made inside gets `UnclippedInterface` as its `ale`."""
    originals: list[tuple[ModuleType, Any]] = []

    def step_in(ale_py: ModuleType) -> None:
        original = vars(ale_py).get("ALEVectorInterface")
        # It is no class if ALE was built without it, or if another thread has replaced it.
        if isinstance(original, type):
            originals.append((ale_py, original))
            vars(ale_py)["ALEVectorInterface"] = partial(UnclippedInterface, original)

    try:
        with _once_imported("ale_py", step_in):
            yield
    finally:
        for ale_py, original in originals:
            vars(ale_py)["ALEVectorInterface"] = original


def ale_interface_of(core: Any) -> UnclippedInterface | None:
    """None unless the unwrapped vector env `core` is ALE's."""
    module = sys.modules.get("ale_py.vector_env")
    if module is None or not isinstance(core, module.AtariVectorEnv):
        return None
    if not isinstance(core.ale, UnclippedInterface):
        raise OptionError(
            "This ALE vector env was made before env was called, so it may clip its rewards before they can be added "
            "up to a score. Make it inside the callable: `lambda: gymnasium.make_vec(...)`."
        )
    return core.ale


@contextmanager
def _once_imported(name: str, callback: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls back at once if the module has been imported, and else when the code inside imports it.

    So an optional package can be reached without importing it for the users who never do.
    """
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        yield
        return
    hook = _Hook(name, callback)
    sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


class _Hook(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _CallingLoader(spec, spec.loader, self._callback)
        return spec


class _CallingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, callback: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader = loader
        self._callback = callback

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # The package finds its data files through its loader.
        self._loader.exec_module(module)
        self._callback(module)
