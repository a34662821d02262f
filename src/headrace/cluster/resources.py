"""Says at once when a cluster is too small. Ray itself would let the extra actors wait for ever."""

import time
from collections.abc import Mapping

import ray

from headrace.core.errors import ResourceError

# Ray's figures trail the actors that have just ended.
_SETTLE_S = 4.0


def check_resources(count: int, each: Mapping[str, float], role: str = "workers") -> None:
    each = {name: amount for name, amount in each.items() if amount}
    if not each or not count:
        return
    needed = {name: amount * count for name, amount in each.items()}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    fit = sum(min(int(node.get(name, 0) / amount + 1e-6) for name, amount in each.items()) for node in nodes)
    deadline = time.monotonic() + _SETTLE_S
    while True:
        free = ray.available_resources()
        available = {name: free.get(name, 0.0) for name in each}
        if fit >= count and all(available[name] + 1e-6 >= needed[name] for name in each):
            return
        if fit < count or time.monotonic() > deadline:
            raise ResourceError(
                f"{count} {role} need {_listed(needed)} ({_listed(each)} each), but the cluster has "
                f"{_listed(available)} available, and its nodes could hold {fit} of them if empty. Ask for less, add "
                "nodes, or pass wait_for_resources=True to wait for an autoscaler."
            )
        time.sleep(0.1)


def _listed(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in amounts.items())
