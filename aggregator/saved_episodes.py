"""The episodes that nobody has popped yet, as JSON for an aggregator's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core.batch.episodes import RECORD, Episodes
from headrace.core.errors import StorageError
from headrace.policies.storage.plain_data import decode_plain, encode_plain

_COLUMNS = ("eps_id", "worker_index", "return", "length", "terminated")


def episodes_to_json(episodes: Episodes) -> tuple[dict[str, object], str | None]:
    """Also returns why some of their details were left out, if any were."""
    details = []
    left_out = None
    for (path, _), (places, values) in episodes.details.items():
        listed = values.tolist() if values.dtype.kind == "O" else values
        try:
            details.append(encode_plain([list(path), places, listed], f"an episode's {'.'.join(map(str, path))}"))
        except StorageError as error:
            left_out = str(error)
    columns = {name: encode_plain(episodes.table[name], name) for name in _COLUMNS}
    return {"columns": columns, "details": details}, left_out


def episodes_from_json(data: Mapping[str, Any]) -> Episodes:
    """Raises, with any kind of error, unless the episodes can be handed to the caller."""
    columns = decode_plain(data["columns"])
    table = np.zeros(len(columns["eps_id"]), RECORD)
    for name in _COLUMNS:
        table[name] = columns[name]
    details = {}
    for path, places, listed in decode_plain(data["details"]):
        values = np.array(listed, object) if isinstance(listed, list) else listed
        details[tuple(path), values.dtype.kind] = places, values
    episodes = Episodes(table, details)
    episodes.as_objects()
    return episodes
