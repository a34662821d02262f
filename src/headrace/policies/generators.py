"""Gives each copy of a policy random numbers of its own, also through generators that no `seed` method reaches."""

import gc
import logging
import random
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from headrace.core.errors import OptionError
from headrace.core.interfaces import Policy
from headrace.core.process.code_names import code_names
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.torch.action_head import ActionHead

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 2_000
"""How many items of one container are searched. A longer container is data, such as a replay buffer."""
_PLAIN = frozenset({int, float, bool, str, bytes, type(None), np.ndarray})
_CONTAINERS = frozenset({dict, OrderedDict, set, list, tuple})
# These are not searched. An ActionHead is seeded by the policy that owns it.
_OPAQUE = (type, ModuleType, CodeType, ActionHead, logging.Logger, random.SystemRandom, *weakref.ProxyTypes)
# The code of these libraries holds no generator of the user's, and searching it would reach most of the process.
_LIBRARIES = sys.stdlib_module_names | {"headrace", "gymnasium", "numpy", "torch", "jax", "flax", "optax", "ray"}

# For each policy's id, the ids of the generators that it shares with the user, which are never seeded. This is not an
# attribute of the policy, because a copy shares none of them.
_spared: dict[int, set[int]] = {}


def seed_own_generators(policy: Policy, seed: int, built_from: object = None) -> None:
    """Seeds, in place, the generators and the inner policies that the policy holds or that its code reads.

    Outside a Ray actor, a generator that came from a class, a global or `built_from` (the factory and config) is left
    alone. It is the user's own object, and policies that share it in one process draw different numbers from it anyway.
    """
    if _runs_only_our_code(policy):
        return  # The policy's `seed` method is enough, and a search would slow a PolicyMap's swaps.
    samples_spaces = "sample" in _names_in_class(type(policy))
    in_actor = _in_actor()
    search = _GeneratorSearch(samples_spaces, policy, shared=in_actor)
    found = search.run([policy])
    if found and not in_actor:
        shared = _shared_with_user(policy, search.seen.values(), built_from, samples_spaces)
        spared = _spared_of(policy)
        spared.update(id(each) for each in found if id(each) in shared)
        found = [each for each in found if id(each) not in spared]
    for index, each in enumerate(found):
        _seed(each, int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))


def refuse_identical_noise(policy: Policy, make_copy: Callable[[int], Policy]) -> None:
    """Refuses a policy whose copies would all hold one JAX key. `make_copy(n)` gives what worker n would hold.

    Such a key cannot be replaced from outside: it is an array, and may as well be a constant or one of the weights.
    """
    if "jax" not in sys.modules or _has_own_seed(policy) or not _jax_keys(policy):
        return
    found = []
    for index in (1, 2):
        twin = make_copy(index)
        found.append(_jax_keys(twin))
        close = getattr(twin, "close", None)
        if twin is not policy and callable(close):
            close()
    if found[0] & found[1]:
        raise OptionError(
            f"{type(policy).__name__} keeps a JAX key and has no seed() method, so its copies in all workers would act "
            "with identical noise. Add a method seed(n) that sets the key to jax.random.key(n)."
        )


class _GeneratorSearch:
    """Walks from some objects to the sources of noise that they hold, in the same order for every copy.

    With `shared`, it also searches what all instances share: classes, and the globals that their code names.
    """

    def __init__(self, samples_spaces: bool, policy: Policy, shared: bool = False) -> None:
        # A space has a generator, but seeding it is wasted unless the policy samples the space.
        self._skipped = _OPAQUE if samples_spaces else (*_OPAQUE, gymnasium.Space)
        self._policy = policy
        self._shared = shared
        self._classes: set[type] = set()
        self.seen: dict[int, object] = {}

    def run(self, roots: Iterable[object], wanted: Callable[[object], bool] | None = None) -> list[Any]:
        queue = self._unseen(roots)
        found = []
        for item in queue:
            if item is not self._policy and (wanted or _can_be_seeded)(item):
                found.append(item)
            if not _is_generator(item) and len(queue) < _MOST_OBJECTS:
                queue += self._unseen(self._held_by(item))
        return found

    def _unseen(self, items: Iterable[object]) -> list[object]:
        unseen = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN or (kind in _CONTAINERS and not item):  # Each torch layer has a dozen empty containers.
                continue
            if id(item) not in self.seen and not issubclass(kind, self._skipped):
                self.seen[id(item)] = item
                unseen.append(item)
        return unseen

    def _held_by(self, item: object) -> Iterator[object]:
        if type(item) is FunctionType:
            yield from item.__closure__ or ()
            yield item.__defaults__
            if self._shared or not _has_globals_of_a_module(item):
                yield from _globals_named_by(item)
            return
        yield from gc.get_referents(item)[:_MOST_ITEMS]
        if self._shared and type(item) not in self._classes:
            self._classes.add(type(item))
            yield from _class_attributes(type(item))


def _runs_only_our_code(policy: Policy) -> bool:
    if not type(policy).__module__.startswith("headrace.policies.") or hasattr(policy, "module"):
        return False
    return connectors_of(policy) is None and "compute_actions" not in vars(policy)


def _spared_of(policy: Policy) -> set[int]:
    if id(policy) not in _spared:
        if not type(policy).__weakrefoffset__:  # Its `__slots__` allow no weak reference.
            return set()
        weakref.finalize(policy, _spared.pop, id(policy), None)
    return _spared.setdefault(id(policy), set())


def _shared_with_user(
    policy: Policy, holdings: Collection[object], built_from: object, samples_spaces: bool
) -> dict[int, object]:
    """By id, what the user's code can reach without the policy. `holdings` are all that the policy holds."""
    roots: list[object] = [np.random.random, random.random]  # These lead to the process's own generators.
    if torch := sys.modules.get("torch"):
        roots.append(torch.default_generator)
    roots.append(built_from)
    for kind in set(map(type, holdings)):
        roots += _class_attributes(kind)
    for item in holdings:
        if type(item) is FunctionType and _has_globals_of_a_module(item):
            roots += _globals_named_by(item)
    shared = _GeneratorSearch(samples_spaces, policy, shared=True)
    shared.seen[id(policy)] = policy  # A script's global may be the policy itself.
    shared.run(roots)
    return shared.seen


def _is_of_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _class_attributes(kind: type) -> list[object]:
    return [value for base in kind.__mro__ if not _is_of_library(base.__module__) for value in vars(base).values()]


def _has_globals_of_a_module(function: FunctionType) -> bool:
    """False for a function that was pickled by value, whose globals were copied with it."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is function.__globals__


def _globals_named_by(function: FunctionType) -> list[object]:
    known = function.__globals__
    if _is_of_library(known.get("__name__")):
        return []
    return [known[name] for name in code_names(function.__code__) if name in known]


def _names_in_class(kind: type) -> set[str]:
    functions = [each for each in _class_attributes(kind) if type(each) is FunctionType]
    return {name for function in functions for name in code_names(function.__code__)}


def _in_actor() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def _is_generator(item: object) -> bool:
    if issubclass(type(item), (np.random.Generator, np.random.RandomState, random.Random)):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and type(item) is torch.Generator


def _can_be_seeded(item: object) -> bool:
    """A generator, or a policy with a `seed` method."""
    kind = type(item)
    return _is_generator(item) or (hasattr(kind, "compute_actions") and callable(getattr(kind, "seed", None)))


def _seed(item: Any, seed: int) -> None:
    if isinstance(item, np.random.Generator):
        # Unlike assigning a state, this also renews the seed sequence that `spawn` uses.
        type(item.bit_generator).__init__(item.bit_generator, seed)
    elif isinstance(item, np.random.RandomState):
        name = item.get_state(legacy=False)["bit_generator"]
        item.set_state(np.random.RandomState(getattr(np.random, name)(seed)).get_state(legacy=False))
    elif hasattr(item, "manual_seed"):
        item.manual_seed(seed)
    else:
        item.seed(seed)


def _has_own_seed(policy: Policy) -> bool:
    """The `seed` that a subclass inherits from a shipped policy knows nothing of the subclass's keys."""
    method = getattr(policy, "seed", None)
    return callable(method) and not (isinstance(method, MethodType) and _is_of_library(method.__module__))


def _jax_keys(policy: Policy) -> set[str]:
    jax = sys.modules["jax"]

    def is_key(item: object) -> bool:
        if not isinstance(item, jax.Array):
            return False
        return str(item.dtype).startswith("key<") or (item.dtype == np.uint32 and item.shape == (2,))

    acting = getattr(policy.compute_actions, "__func__", None)
    roots = [policy, *(_globals_named_by(acting) if type(acting) is FunctionType else ())]
    return {repr(key) for key in _GeneratorSearch(False, policy).run(roots, is_key)}
