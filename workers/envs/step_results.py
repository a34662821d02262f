"""Reads what an env's `reset` and `step` return."""

from collections.abc import Mapping

from gymnasium import spaces

from headrace.core.errors import BatchError
from headrace.core.nest import Nest
from headrace.core.spaces.infos import batch_infos
from headrace.core.spaces.values import Space


def checked_result(count: int, method: str, result: Nest) -> Nest:
    """The result of the env's `method`, if it has `count` parts."""
    if not isinstance(result, (tuple, list)) or len(result) != count:
        names = "obs, info" if count == 2 else "obs, reward, terminated, truncated, info"
        raise BatchError(f"The env's {method}() must return ({names}). For an env of the old Gym, use Shimmy.")
    return result


def as_info(space: Space, obs: Nest, info: object, is_batch: bool = False) -> Nest:
    """Always a mapping. It gains any mask that the observation holds beyond its space, and is about to lose."""
    if is_batch and isinstance(info, list | tuple) and all(isinstance(row, Mapping) for row in info):
        info = batch_infos(info)
    known = info if isinstance(info, (dict, Mapping)) else {}
    if isinstance(obs, dict) and "action_mask" in obs and isinstance(space, spaces.Dict):
        return known if "action_mask" in space.spaces else {**known, "action_mask": obs["action_mask"]}
    return known
