"""Reads a vector env's autoreset mode, and finds the final observations in a same-step info."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.workers.envs.vector.pools import is_pool

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
"""Gymnasium's name, its earlier one, and that of Stable-Baselines3."""
END_KEYS = (*FINAL_KEYS, "final_info")
"""All that a same-step info tells of the episodes that have ended."""
AS_SAME_STEP = (
    "If it resets in the step that ends an episode, set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP and give "
    "the last observations as info['final_obs']."
)


def final_key(info: Mapping[str, Nest]) -> str:
    """The name under which this info has its final observations, or would have them."""
    return next((key for key in FINAL_KEYS if info.get(key) is not None), FINAL_KEYS[0])


def declared_mode(env: Any) -> AutoresetMode | None:
    # `metadata` is often a class attribute that another env has written to, so the attribute comes first.
    mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None and env.metadata is not gymnasium.Env.metadata:
        mode = env.metadata.get("autoreset_mode")
    if mode is None:
        return AutoresetMode.NEXT_STEP if is_pool(env.unwrapped) else None
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise OptionError(f"The vector env's autoreset_mode must be a Gymnasium AutoresetMode, not {mode!r}.") from None


def autoreset_mode(env: Any) -> AutoresetMode:
    mode = declared_mode(env)
    if mode is None:
        raise OptionError(
            f"The vector env {type(env.unwrapped).__name__} names no autoreset mode, and a wrong guess would lose or "
            "invent a step in each episode. If it resets in the step after an episode's last, as Gymnasium's do, give "
            f"it `metadata = {{'autoreset_mode': AutoresetMode.NEXT_STEP}}`. {AS_SAME_STEP} If it never resets by "
            "itself, declare DISABLED."
        )
    return mode
