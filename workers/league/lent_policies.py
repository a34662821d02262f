"""The frozen policies that the user has been handed. Each reports its next use, since any use may change it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from headrace.core.interfaces import Policy
from headrace.policies.state import state_checksum
from headrace.policies.storage.policy_map import PolicyMap

_OWN_CLASS = "_headrace_own_class"
_set_class = vars(object)["__class__"].__set__
_listeners: dict[int, set[Callable[[], None]]] = {}
"""By an object's `id`, what is called at its next use."""


@dataclass(eq=False)
class _Loan:
    """It has no reference to the policy, which would keep the PolicyMap from spilling it."""

    policy_id: str
    checksum: int
    used_ids: set[str]

    def note_use(self) -> None:
        self.used_ids.add(self.policy_id)


class LentPolicies:
    """Finds changes made in place. Only a policy that was used since the last batch is compared with its checksum."""

    def __init__(self, policy_map: PolicyMap) -> None:
        self._map = policy_map
        self._loans: dict[str, _Loan] = {}
        self._used: set[str] = set()
        self._changed: set[str] = set()
        policy_map.before_spill = self._before_spill

    def lend(self, policy_id: str) -> Policy:
        policy: Policy = self._map[policy_id]
        _report_use(policy)
        if policy_id not in self._loans:
            self._loans[policy_id] = _Loan(policy_id, state_checksum(policy), self._used)
        self._used.add(policy_id)
        return policy

    def may_have_changed(self) -> list[str]:
        return sorted(self._used | self._changed)

    def take_change(self, policy_id: str) -> bool:
        """Whether the policy has changed since this was last asked, with or without a reported use."""
        self._compare(policy_id)
        has_changed = policy_id in self._changed
        self._changed.discard(policy_id)
        return has_changed

    def _compare(self, policy_id: str) -> None:
        loan = self._loans.get(policy_id)
        policy = self._map.peek(policy_id)
        if loan is None or policy is None:
            return
        _report_use(policy)
        checksum = state_checksum(policy)
        if checksum != loan.checksum:
            loan.checksum = checksum
            self._changed.add(policy_id)

    def await_next_use(self) -> None:
        """Call it once a batch has taken the changes. At any other time the user may be in the middle of one."""
        used = [(self._loans[key], self._map.peek(key)) for key in list(self._used) if key in self._loans]
        # Finding the modules is a use itself, so it comes first.
        parts = [(loan, part) for loan, policy in used for part in _with_all_layers(policy)]
        self._used.clear()
        for loan, part in parts:
            _call_at_next_use(part, loan.note_use)

    def forget(self, policy_id: str) -> None:
        if self._loans.pop(policy_id, None):
            _report_use(self._map.peek(policy_id))
        self._used.discard(policy_id)
        self._changed.discard(policy_id)

    def _before_spill(self, policy_id: str) -> None:
        """A spill may come in the middle of another edit, so a change is only remembered here."""
        self._compare(policy_id)
        self._loans.pop(policy_id, None)
        self._used.discard(policy_id)

    def close(self) -> None:
        for policy_id in list(self._loans):
            self.forget(policy_id)


def _torch_modules(value: object) -> list[object]:
    """A policy's modules, or a module's layers. The user may keep one, and change it without any use of the policy."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    attributes = [*getattr(value, "__dict__", {}).values(), getattr(value, "module", None)]
    if issubclass(type(value), torch.nn.Module):
        attributes += torch.nn.Module.children(value)
    return [attribute for attribute in attributes if issubclass(type(attribute), torch.nn.Module)]


def _with_all_layers(policy: object) -> list[object]:
    found = {id(policy): policy}
    unseen = [policy]
    while unseen:
        new = {id(module): module for module in _torch_modules(unseen.pop()) if id(module) not in found}
        found |= new
        unseen += new.values()
    return list(found.values())


def _call_at_next_use(value: object, listener: Callable[[], None]) -> None:
    """Until then the object has a subclass of its class, as a module does under `importlib.util.LazyLoader`."""
    _listeners.setdefault(id(value), set()).add(listener)
    kind: type = type(value)
    try:
        if not _is_reporting(kind):
            _set_class(value, _reporting_class(kind))
    except Exception:  # A class may refuse subclasses with any error. Its object then counts as always in use.
        _report_use(value)


def _report_use(value: object) -> None:
    """Gives the object its own class back, and so too its modules, whose types are compared when it is copied."""
    kind = type(value)
    if _is_reporting(kind):
        _set_class(value, vars(kind)[_OWN_CLASS])
        for module in _torch_modules(value):
            _report_use(module)
    for listener in _listeners.pop(id(value), ()):
        listener()


def _is_reporting(kind: type) -> bool:
    return _OWN_CLASS in vars(kind)


@lru_cache(maxsize=256)
def _reporting_class(own: type) -> type:
    def reporting(method: str) -> Callable[..., object]:
        def call(value: object, *args: object) -> object:
            _report_use(value)
            # A subclass that the user has made of `type(policy)` inherits this method, and keeps its class.
            return getattr(own, method)(value, *args)

        return call

    members: dict[str, object] = {name: reporting(name) for name in ("__getattribute__", "__setattr__", "__delattr__")}
    members |= {"__slots__": (), _OWN_CLASS: own}
    return type(f"Reporting{own.__name__}", (own,), members)
