"""What `headrace inspect` says about anything that Headrace stores."""

import json
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

from headrace.aggregator.ledger import Ledger
from headrace.aggregator.saving import state
from headrace.core.batch.columns import COLUMNS
from headrace.core.codec import codec
from headrace.core.codec.items import Items
from headrace.core.codec.layout import BY_STEP
from headrace.core.errors import StorageError
from headrace.policies.description import in_words
from headrace.policies.storage.checkpoint import describe_checkpoint
from headrace.policies.storage.manifest import is_checkpoint
from headrace.replay.buffer import buffer_file
from headrace.replay.recordings.summary import describe_leaf, describe_recording

_LARGEST_MANIFEST = 64 << 20
_STATISTICS = (
    "num_steps_sampled",
    "num_steps_delivered",
    "num_steps_dropped",
    "num_steps_replayed",
    "num_batches",
    "num_worker_restarts",
    "episodes",
)


def describe(path: str) -> dict[str, object]:
    """Plain values, fit for JSON, of which `kind` is the first. Whatever is damaged is a StorageError."""
    if "://" in path:  # Only a recording can lie in a bucket.
        return _recording(path)
    if is_checkpoint(path):
        return {"kind": "checkpoint", **describe_checkpoint(path)}
    found = _format_of(path)
    if found == state.FORMAT.name:
        return {"kind": "saved stream", **_saved_stream(path), "bytes": os.path.getsize(path)}
    if found == buffer_file.FORMAT.name:
        return {"kind": "replay buffer", **_saved_buffer(path), "bytes": os.path.getsize(path)}
    return _recording(path)


def _recording(path: str) -> dict[str, object]:
    summary: dict[str, Any] = {"kind": "recording", **describe_recording(path)}
    if "policies" in summary:
        summary["policies"] = {name: in_words(policy) for name, policy in summary["policies"].items()}
    return summary


def _format_of(path: str) -> object:
    """What the manifest says, if this is a local zip file with one."""
    if not os.path.isfile(path) or not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if "manifest.json" not in archive.namelist():
                return None
            with archive.open("manifest.json") as manifest:
                return json.loads(manifest.read(_LARGEST_MANIFEST))["format"]
    except Exception as error:  # Damaged bytes can make zipfile raise nearly anything.
        raise StorageError(f"{path} is damaged, or not Headrace's: {type(error).__name__}: {error}") from error


def _saved_stream(path: str) -> dict[str, object]:
    try:
        saved = state.load_state(path)
    except StorageError as error:  # It names the option through which a stream reads the file.
        raise StorageError(str(error).removeprefix("resume_from: ")) from error
    ledger = Ledger()
    ledger.restore(saved.ledger)
    statistics = ledger.stats()
    ended = bool(saved.ledger["episodes"])
    fragments = list(saved.ring.fragments)
    kept = list(saved.ring.kept)
    return {
        "times_resumed": saved.run,
        "weights_version": saved.weights_version,
        **{name: statistics[name] for name in _STATISTICS},
        **{name: statistics[name] if ended else None for name in ("episode_return_mean", "episode_len_mean")},
        "replay_slots": len(fragments) + len(kept),
        "replay_steps": _steps(fragments) + _steps(kept),
        "demonstration_steps": _steps(kept),
        **_replayed([*kept, *fragments]),
    }


def _steps(fragments: Sequence[Items]) -> int:
    return sum(fragment.steps for fragment in fragments)


def _replayed(fragments: Sequence[Items]) -> dict[str, object]:
    """With several policies, the steps of each, and its id before each column's name."""
    columns = {}
    steps = Counter[str]()
    lengths = set()
    for policy in (policy for fragment in fragments for policy in fragment.policies):
        packed = policy.packed
        lengths.add(packed.unroll_length or 0)
        prefix = () if policy.policy_id is None else (policy.policy_id,)
        if policy.policy_id is not None:
            valid = codec.unpack([packed.whole], only=["valid"])[COLUMNS].get("valid")
            steps[policy.policy_id] += packed.offsets[-1] if valid is None else int(valid.sum())
        for leaf in packed.layout.leaves:
            if leaf.axis == BY_STEP:
                columns[_name([*prefix, leaf.name])] = describe_leaf(leaf.dtype, leaf.shape)
    found = {"unroll_length": max(lengths, default=0), "replay_steps_by_policy": dict(steps), "columns": columns}
    return {name: value for name, value in found.items() if value}


def _saved_buffer(path: str) -> dict[str, object]:
    options, _, contents = buffer_file.read_buffer(path)
    if contents is None:
        return {"steps": 0, **options._asdict()}
    return {
        "steps": len(contents.store.steps),
        "num_drawable": int(contents.sum_tree.count),
        "kept_steps": contents.occupancy.kept["steps"],
        "steps_ever_added": contents.added.steps,
        "memory_bytes": int(contents.occupancy.nbytes),
        **options._asdict(),
        "columns": {
            _name(keys): describe_leaf(dtype, shape)
            for table in contents.store.tables.values()
            for keys, dtype, shape in table.codec.spec.leaves()
        },
    }


def _name(keys: Sequence[object]) -> str:
    return "/".join(map(str, keys))
