"""What it takes to make rows of the columns in RLlib's recordings."""

import re

import numpy as np

from headrace.core.errors import StorageError
from headrace.replay.offline.rows import Rows, check_plain, in_file_order

# These hold objects, or one value a batch or a sequence.
_NOT_COLUMNS = re.compile(r"type|infos|seq_lens|state_in(_\d+)?|__index_level_\d+__")


def is_column(name: str) -> bool:
    return not _NOT_COLUMNS.fullmatch(name)


def normalised(rows: Rows) -> Rows:
    if not rows.keys() & {"obs", "actions", "rewards"}:
        raise StorageError(f"it is no recording, having none of obs, actions and rewards among {sorted(rows)}")
    check_plain(rows)
    if "dones" in rows:
        dones = rows.pop("dones").astype(bool)
        rows.setdefault("terminateds", dones & ~rows.get("truncateds", np.False_).astype(bool))
        rows.setdefault("truncateds", dones & ~rows["terminateds"].astype(bool))
    return in_file_order(rows)
