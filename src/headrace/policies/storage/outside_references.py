"""Tells whether anyone but a PolicyMap still holds one of its policies.

A weak reference would tell only once the policy is gone, too late to write its state and close it. So this does for
one policy what the garbage collector does for all objects: it subtracts from each part's reference count the references
that come from other parts. What is left over comes from outside.
"""

import builtins
import gc
import sys
from collections import Counter
from collections.abc import Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

from headrace.core.interfaces import Policy

# References from beyond this many parts count as outside ones, so a policy stays in memory when in doubt.
_MOST_PARTS = 200_000
_NO_PARTS = (type, ModuleType, FrameType)


def has_outside_references(table: Mapping[str, Policy], policy_id: str) -> bool:
    """Whether anything but `table` leads to `table[policy_id]`, or to one of its torch parameters.

    The parameters count because an optimiser trains them without holding the policy. The caller must not have the
    policy in a variable, since that would count too.
    """
    parts, links = _parts_of(table, policy_id)
    inside = Counter(target for targets in links.values() for target in targets)
    inside[id(table[policy_id])] += 1
    # `getrefcount` also counts `parts` and its own argument. An object that only `parts` holds gives that baseline.
    parts[0] = object()
    counts = {key: sys.getrefcount(parts[key]) for key in parts}
    reached = [key for key in links if counts[key] - counts[0] > inside[key]]
    seen = set(reached)
    for key in reached:
        news = set(links[key]) - seen
        seen |= news
        reached += news
    if id(table[policy_id]) in seen:
        return True
    return any(_is_trainable(parts[key]) for key in seen)


def _is_trainable(part: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(part), torch.nn.Parameter) and part.requires_grad


def _parts_of(table: Mapping[str, Policy], policy_id: str) -> tuple[dict[int, object], dict[int, list[int]]]:
    """The policy and what it leads to, by `id`, and for each of them the ids of the parts that it refers to."""
    queue: list[object] = [table[policy_id]]
    parts = {id(queue[0]): queue[0]}
    links = {}
    for part in queue:
        targets = []
        for other in _referents(part):
            if id(other) not in parts:
                if other is table or issubclass(type(other), _NO_PARTS) or len(parts) >= _MOST_PARTS:
                    continue
                parts[id(other)] = other
                queue.append(other)
            targets.append(id(other))
        links[id(part)] = targets
    return parts, links


def _referents(part: object) -> list[object]:
    referents = filter(gc.is_tracked, gc.get_referents(part))
    if type(part) is FunctionType:  # Its globals lead to the whole program.
        return [other for other in referents if other is not part.__globals__ and other is not vars(builtins)]
    return list(referents)
