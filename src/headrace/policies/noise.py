"""Notices a policy whose copies would all draw the same random numbers."""

import gc
import inspect
import logging
import pickle
import random
import sys
import warnings
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType

import gymnasium
import numpy as np

from headrace.core.interfaces import Policy
from headrace.policies.calling import close_policy

_MOST_OBJECTS = 20_000
_OPAQUE = (type, ModuleType, logging.Logger, random.SystemRandom, *weakref.ProxyTypes)


def warn_of_identical_noise(policy: Policy, make_copy: Callable[[int], Policy]) -> None:
    """`make_copy(n)` gives what worker n would hold. It is called only for a policy with a generator and no `seed`."""
    if callable(getattr(policy, "seed", None)) or not _generators(policy):
        return
    found = []
    for index in (1, 2):
        found.append(_generators(twin := make_copy(index)))
        if twin is not policy:
            close_policy(twin)
    if shared := found[0] & found[1]:
        warnings.warn(
            f"{type(policy).__name__} keeps its own random generator (a {min(shared)[0]}) and has no seed() method, so "
            "its copies in all workers would act with identical noise. Add a method seed(n) that seeds it again.",
            stacklevel=3,
        )


def _generators(policy: Policy) -> set[tuple[str, bytes]]:
    """The kind and state of each generator that the policy holds, or reads from a global of the script."""
    acting = inspect.unwrap(getattr(policy.compute_actions, "__func__", policy.compute_actions))
    names = _names(acting.__code__) if isinstance(acting, FunctionType) else ()
    script = vars(sys.modules["__main__"]) if type(policy).__module__ == "__main__" else {}
    # Many a policy holds a space and never samples it.
    skipped = _OPAQUE if "sample" in names else (*_OPAQUE, gymnasium.Space)
    queue: list[object] = [policy, *(script[name] for name in names if name in script)]
    seen, found = set(map(id, queue)), set()
    for item in queue:
        if issubclass(type(item), skipped):
            continue
        if (state := _state(item)) is not None:
            found.add((type(item).__name__, state))
        elif len(queue) < _MOST_OBJECTS:
            held = item.__closure__ or () if isinstance(item, FunctionType) else gc.get_referents(item)
            queue += [each for each in held[: _MOST_OBJECTS // 20] if id(each) not in seen]
            seen.update(map(id, held))
    return found


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _state(item: object) -> bytes | None:
    if isinstance(item, np.random.Generator):
        return pickle.dumps(item.bit_generator.state)
    if isinstance(item, np.random.RandomState | random.Random):
        return pickle.dumps(item)
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Generator):
        return bytes(item.get_state().numpy())
    if (jax := sys.modules.get("jax")) and isinstance(item, jax.Array):
        is_key = str(item.dtype).startswith("key<") or (item.dtype == np.uint32 and item.shape == (2,))
        return repr(item).encode() if is_key else None
    return None
