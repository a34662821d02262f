"""Which of the rows that are cut reach the learner."""

import numpy as np

from headrace.core.nest import Array
from headrace.workers.collect.slots.loop import SlotLoop


def deliverable(loop: SlotLoop, rows: Array, units: Array | None, deliver_frozen: bool) -> tuple[Array, int]:
    """Marks the rows to deliver, frees the others, and counts those among them that were wanted.

    A removed policy's rows are dropped, and take with them all that share their value in `units`: a team or a group.
    """
    policies = loop.rows.policy[rows]
    is_wanted = np.ones(len(rows), bool) if deliver_frozen else loop.seating.are_trained(policies)
    removed = [number for number, policy in loop.seating.policies.items() if policy.member.is_removed]
    is_kept = is_wanted
    if removed:
        is_dropped = is_wanted & np.isin(policies, removed)
        is_kept = is_wanted & ~(is_dropped if units is None else np.isin(units, units[is_dropped]))
    loop.free(rows[~is_kept])
    return is_kept, int(np.count_nonzero(is_wanted) - np.count_nonzero(is_kept))
