"""StrategySpec: a probability over a population of policies, which reports each change that is made to it."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast
from weakref import WeakValueDictionary

import numpy as np

from headrace.core.checks import flag, real_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Array
from headrace.policies.building import create
from headrace.policies.calling import validate_policy_id
from headrace.policies.spec import PolicySpec, merge_configs

Revision: TypeAlias = tuple[object, ...]

_report_numbers = itertools.count(1)
_last_report = 0
_alive: "WeakValueDictionary[int, StrategySpec]" = WeakValueDictionary()


def _report() -> int:
    global _last_report
    number = next(_report_numbers)
    _last_report = number
    return number


def last_report() -> int:
    """A number that changes whenever any strategy of this process is made or changed."""
    return _last_report


def num_strategies() -> int:
    """How many there are in this process."""
    return len(_alive)


def _reporting(method: Callable[..., Any], *, only_appends: bool = False) -> Any:
    def mutate(self: "ReportingList", *args: object, **kwargs: object) -> object:
        try:
            return method(self, *args, **kwargs)
        finally:  # Only now, or another thread could take the report before the change is there.
            if not only_appends:
                self.token = next(_report_numbers)
            _report()

    return mutate


class ReportingList(list[Any]):
    """A strategy's `policy_ids` or `probabilities`.

    It keeps its `token` while it is only appended to. So whoever has seen the first n items under that token needs to
    check or send only the rest.
    """

    def __init__(self, items: Iterable[object] = ()) -> None:
        super().__init__(items)
        self.token = _report()

    def __reduce__(self) -> tuple[object, ...]:
        return ReportingList, (list(self),)  # A copy needs a token of its own.

    def with_item(self, item: object) -> "ReportingList":
        """A longer copy, which takes over the token."""
        longer = ReportingList(self)
        longer.append(item)
        longer.token, self.token = self.token, longer.token
        return longer

    append = _reporting(list.append, only_appends=True)
    extend = _reporting(list.extend, only_appends=True)
    __iadd__ = _reporting(list.__iadd__, only_appends=True)
    __imul__ = _reporting(list.__imul__)
    __setitem__ = _reporting(list.__setitem__)
    __delitem__ = _reporting(list.__delitem__)
    insert = _reporting(list.insert)
    pop = _reporting(list.pop)
    remove = _reporting(list.remove)
    clear = _reporting(list.clear)
    sort = _reporting(list.sort)
    reverse = _reporting(list.reverse)


@dataclass
class _Cache:
    """Results that take a pass over all members, each with the strategy's revision for which it holds."""

    valid_at: Revision | None = None
    cumulative: tuple[Revision, Array] | None = None


@dataclass
class StrategySpec:
    """A mix of policies, from which one is drawn for each episode of an agent that is mapped to it.

    Args:
        id: Its name, under the rules for a policy's id.
        policy_ids: The members, none of them twice.
        probabilities: One for each member, adding up to 1. None is uniform, and stays so as members are added.
        policy_spec: What `gen_policy` builds.
        shared: If True, all the agents of an episode that are mapped to a strategy of this `id` play one draw.
            Otherwise each draws for itself.
    """

    id: str
    policy_ids: Sequence[str]
    probabilities: Sequence[float] | None = None
    policy_spec: PolicySpec | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        self.policy_ids = list(self.policy_ids)
        check_strategy(self)
        self.set_probabilities(self.probabilities)

    def __setattr__(self, name: str, value: Any) -> None:
        is_list = name == "policy_ids" or (name == "probabilities" and value is not None)
        if is_list and not isinstance(value, ReportingList):
            if isinstance(value, str) or not isinstance(value, Iterable):
                items = "ids" if name == "policy_ids" else "numbers"
                raise OptionTypeError(f"{name} must be a list of {items}, not {value!r}.")
            value = ReportingList(value)
        super().__setattr__(name, value)
        _alive[id(self)] = self
        _report()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        for name, value in state.items():
            StrategySpec.__setattr__(self, name, value)

    def set_probabilities(self, probabilities: Iterable[float] | None) -> None:
        """Takes one for each of `policy_ids`, in their order, adding up to 1, or None for uniform."""
        was_valid = _cache_of(self).valid_at == revision_of(self)
        self.probabilities = _checked_probabilities(probabilities, len(self.policy_ids))
        if was_valid:
            _cache_of(self).valid_at = revision_of(self)

    def add(self, policy_id: str, probability: float | None = None) -> None:
        """Adds a member, by default with 1/n of the new n. The others keep their ratios and share the rest."""
        validate_policy_id(policy_id)
        if policy_id in self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} already holds policy {policy_id!r}.")
        was_valid = _cache_of(self).valid_at == revision_of(self)
        if probability is not None or self.probabilities is not None:
            self.probabilities = self._probabilities_with(probability)
        self.policy_ids = members_of(self).with_item(policy_id)
        if was_valid:
            _cache_of(self).valid_at = revision_of(self)

    def _probabilities_with(self, probability: float | None) -> list[float]:
        size = len(self.policy_ids)
        new = 1 / (size + 1) if probability is None else real_number("probability", probability, allow_zero=True)
        if new > 1 or (not size and new != 1):
            raise OptionError(f"probability must be at most 1, and 1 for the first member, not {probability}.")
        shares = self.probabilities or [1 / size for _ in range(size)]
        return [*(share * (1 - new) for share in shares), new]

    def remove(self, policy_id: str) -> None:
        """Takes a member out. The others keep their ratios, or are uniform if none of them had any chance."""
        if policy_id not in self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} holds no policy {policy_id!r}.")
        pairs = zip(self.policy_ids, self.probabilities or (), strict=False)
        shares = [share for member, share in pairs if member != policy_id]
        total = sum(shares)
        self.policy_ids = [member for member in self.policy_ids if member != policy_id]
        self.probabilities = [share / total for share in shares] if total else None

    def sample(self, rng: np.random.Generator | None = None) -> str:
        """Draws a member's id, with `rng` or else from fresh entropy. Without members that is an `OptionError`."""
        if not self.policy_ids:
            raise OptionError(f"Strategy {self.id!r} has no members to draw from. add() one first.")
        rng = np.random.default_rng(rng)
        if self.probabilities is None:
            return self.policy_ids[rng.choice(len(self.policy_ids))]
        index = self._cumulative_probabilities().searchsorted(rng.random(), side="right")
        return self.policy_ids[int(index)]

    def _cumulative_probabilities(self) -> Array:
        revision = revision_of(self)
        cached = _cache_of(self).cumulative
        if cached is None or cached[0] != revision:
            sums = np.cumsum(_checked_probabilities(self.probabilities, len(self.policy_ids)) or ())
            cached = (revision, sums / sums[-1])
            _cache_of(self).cumulative = cached
        return cached[1]

    def gen_policy(self, device: object = None) -> Any:
        """A new, untrained policy from `policy_spec`, with `config["device"]` set. Give it a member's weights."""
        spec = self.policy_spec
        if spec is None or spec.policy_class is None:
            raise OptionError(f"Strategy {self.id!r} needs a policy_spec with a policy_class to make a policy.")
        config = merge_configs(spec.config, None if device is None else {"device": device})
        return create(self.id, replace(spec, config=config))


def _cache_of(strategy: StrategySpec) -> _Cache:
    """The cache is no field of the dataclass, and filling it is not reported as a change."""
    cache: _Cache = vars(strategy).setdefault("_cache", _Cache())
    return cache


def members_of(strategy: StrategySpec) -> ReportingList:
    return cast("ReportingList", strategy.policy_ids)


def revision_of(strategy: StrategySpec) -> Revision:
    """A value that stays equal until the strategy is changed. It does not read the members."""
    lists = [items for items in (strategy.policy_ids, strategy.probabilities) if isinstance(items, ReportingList)]
    return strategy.id, strategy.shared, *((items.token, len(items)) for items in lists)


def check_strategy(strategy: StrategySpec) -> None:
    """Raises what the constructor would raise, since assignments to the fields are not checked."""
    revision = revision_of(strategy)
    if _cache_of(strategy).valid_at == revision:
        return
    validate_policy_id(strategy.id)
    flag("shared", strategy.shared)
    if not isinstance(strategy.policy_spec, PolicySpec | None):
        raise OptionTypeError(f"policy_spec must be a PolicySpec or None, not {strategy.policy_spec!r}.")
    for policy_id in strategy.policy_ids:
        validate_policy_id(policy_id)
    if len(set(strategy.policy_ids)) != len(strategy.policy_ids):
        raise OptionError(f"policy_ids names a policy twice: {strategy.policy_ids}.")
    _checked_probabilities(strategy.probabilities, len(strategy.policy_ids))
    _cache_of(strategy).valid_at = revision


def _checked_probabilities(probabilities: Iterable[float] | None, num_members: int) -> list[float] | None:
    if probabilities is None:
        return None
    if not isinstance(probabilities, Iterable):
        raise OptionTypeError(f"probabilities must be a list of numbers, not {probabilities!r}.")
    given = [real_number("Each of probabilities", share, allow_zero=True) for share in probabilities]
    if len(given) != num_members:
        raise OptionError(f"There are {len(given)} probabilities for {num_members} policy_ids.")
    if given and not math.isclose(sum(given), 1, abs_tol=1e-5):
        raise OptionError(f"probabilities must add up to 1, not {sum(given)}.")
    return given
