"""Reads a PettingZoo env's global state, for `include_state`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.spaces.conform import conformer
from headrace.workers.collect.column_type import ColumnType


class StateReader:
    """A state follows the env's `state_space`. Without one, it keeps the nesting and shape of its first value."""

    def __init__(self, env: object) -> None:
        space = getattr(env, "state_space", None)  # PettingZoo makes it optional.
        self._conform = conformer(space, "state") if isinstance(space, gymnasium.Space) else None
        self._column_type: ColumnType | None = None

    def __call__(self, env: Any) -> Nest:
        """A copy of the state as it is now."""
        try:
            state = env.state()
        except NotImplementedError as error:
            raise OptionError(f"include_state=True needs an env with a state() method, and {env} has none.") from error
        if self._conform:
            return self._conform(state, ())
        state = _one_row(state)
        self._column_type = self._column_type or ColumnType("state", state, 1)
        return nest.take(self._column_type.conform(state, 1), 0)


def check_state(env: Any) -> None:
    """Raises unless the state can be read. It resets the env, since no env has a state before that."""
    env.reset(seed=0)
    StateReader(env)(env)


def _one_row(value: Nest) -> Nest:
    if isinstance(value, Mapping):
        return {key: _one_row(item) for key, item in value.items()}
    return tuple(map(_one_row, value)) if isinstance(value, tuple) else np.asarray(value)[None]
