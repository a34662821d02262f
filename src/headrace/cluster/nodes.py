"""Names the nodes that Ray has declared dead. Such a node does not come back by itself, even when its network does."""

from collections.abc import Collection
from typing import NamedTuple


class Node(NamedTuple):
    """A row of Ray's table of nodes. Each `ray start` adds one, and the rows of dead nodes stay."""

    node_id: str
    hostname: str
    ip: str
    started_at: float
    died_at: float | None = None
    was_retired: bool = False
    """Whether it was stopped on purpose, by `ray stop` or an autoscaler."""


def lost_among(nodes: Collection[Node]) -> list[Node]:
    """The nodes that died without being stopped on purpose, and on whose machine no node has been started since."""
    latest_start: dict[str, float] = {}
    for node in nodes:
        latest_start[node.ip] = max(node.started_at, latest_start.get(node.ip, 0))
    lost = []
    for node in nodes:
        if node.died_at is None or node.was_retired:
            continue
        if latest_start[node.ip] < node.died_at:
            lost.append(node)
    return lost


def describe_loss(lost: Collection[Node], head_address: str) -> str:
    """One sentence, without its full stop."""
    names = ", ".join(f"{node.hostname} ({node.ip})" for node in lost)
    return (
        f"Ray has declared {'node' if len(lost) == 1 else 'nodes'} {names} dead, and a dead node does not rejoin by "
        f"itself: once the machine is reachable, run `ray start --address={head_address}` on it"
    )
