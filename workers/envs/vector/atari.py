"""Keeps the points that ALE's vector env would clip away before anything could add them up.

It clips in C++ and does not say how it was set up, so Headrace steps in while the env is being made.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.nest import Array, Nest
from headrace.workers.envs.import_hook import once_imported

_INSTEAD = (
    "Leave it out, and cut the returns in the learner where info_keys={'lives': 0} falls. Or use EnvPool's "
    "episodic_life=True, or an EpisodicLifeEnv wrapper around each single env."
)
_REFUSED = {
    "episodic_life": "starts a new game at each lost life, so no game is played out and no score is a game's.",
    "life_loss_info": "flags an end without a reset or a last observation, so the rows around it would be wrong.",
}


class Emulators:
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
    """Each ALE vector env that is made inside gets `Emulators` as its `ale`."""
    originals: list[tuple[ModuleType, Any]] = []

    def step_in(ale_py: ModuleType) -> None:
        original = vars(ale_py).get("ALEVectorInterface")
        if isinstance(original, type):  # Else ALE was built without it, or another thread has stepped in.
            originals.append((ale_py, original))
            vars(ale_py)["ALEVectorInterface"] = partial(Emulators, original)

    try:
        with once_imported("ale_py", step_in):
            yield
    finally:
        for ale_py, original in originals:
            vars(ale_py)["ALEVectorInterface"] = original


def emulators_of(core: Any) -> Emulators | None:
    """None unless the unwrapped vector env `core` is ALE's."""
    module = sys.modules.get("ale_py.vector_env")
    if module is None or not isinstance(core, module.AtariVectorEnv):
        return None
    if not isinstance(core.ale, Emulators):
        raise OptionError(
            "This ALE vector env was made before env was called, so it may clip its rewards before they can be added "
            "up to a score. Make it inside the callable: `lambda: gymnasium.make_vec(...)`."
        )
    return core.ale
