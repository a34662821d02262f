"""An aggregator's saved state: a zip file of JSON and raw chunks. docs/state-format.md describes it."""

import json
import os
import random
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.aggregator.ledger import Ledger, LedgerState
from headrace.aggregator.saving import fragments_v1
from headrace.aggregator.saving.fragments import from_saved, stored_int, to_saved
from headrace.core.batch.episodes import NO_EPISODES, RECORD, Episodes
from headrace.core.checks import fraction
from headrace.core.codec.items import Items
from headrace.core.errors import StorageError
from headrace.core.manifest import MANIFEST, Format
from headrace.policies.storage.encoding import decode_plain, encode_plain
from headrace.replay.ring import RingState

FORMAT = Format("headrace-aggregator-state", 2, "an aggregator's state")
_FRAGMENT_FILE = re.compile(r"\w+/(fragments|kept)/\d+\.(json|bin)")
_EPISODE_COLUMNS = ("eps_id", "worker_index", "return", "length", "terminated")


class State(NamedTuple):
    run: int
    """How often the stream has been resumed."""
    weights_version: int
    ledger: LedgerState
    ring: RingState
    episodes: Episodes = NO_EPISODES
    """The episodes that were not yet popped."""
    settings: Mapping[str, object] = {}
    """As `EnvWorkers.saved_settings` gives them."""
    replay_max_bytes: int | None = None
    """The `replay_buffer_max_bytes` under which the ring was filled."""
    episodes_lack: str | None = None
    """Why the file lacks some of the episodes' details. Only `load_state` sets it."""


def save_state(path: str | os.PathLike[str], state: State) -> None:
    ring = state.ring
    episodes, episodes_lack = _episodes_to_json(state.episodes)
    manifest = FORMAT.manifest(
        run=state.run,
        weights_version=state.weights_version,
        ledger=state.ledger,
        replay_max_bytes=state.replay_max_bytes,
        episodes_lack=episodes_lack,
        ring=ring._asdict() | {"fragments": len(ring.fragments), "kept": len(ring.kept)},
    )
    with FORMAT.writing_zip(path) as archive:
        archive.writestr(MANIFEST, json.dumps(manifest))
        archive.writestr("episodes.json", json.dumps(episodes))
        archive.writestr("settings.json", json.dumps(state.settings))
        for kind, fragments in (("fragments", ring.fragments), ("kept", ring.kept)):
            for index, fragment in enumerate(fragments):
                _write_fragment(archive, f"ring/{kind}/{index}", fragment)


def _write_fragment(archive: zipfile.ZipFile, name: str, fragment: Items) -> None:
    index, data = to_saved(fragment)
    archive.writestr(f"{name}.json", json.dumps(index))
    archive.writestr(f"{name}.bin", data)


def _check_numbers(manifest: dict[str, Any]) -> None:
    ledger = manifest["ledger"]
    for name in ("run", "weights_version"):
        stored_int(manifest[name], name)
    for name, count in ledger["counts"].items():
        stored_int(count, name)
    for worker_index, timestep in ledger.get("timesteps", ()):
        stored_int(worker_index, "a number in timesteps")
        stored_int(timestep, "a number in timesteps")
    with np.errstate(invalid="raise"):
        Ledger().restore(ledger)


def run_after(path: str | os.PathLike[str]) -> int:
    """The number of the run that resumes from the file. Raises unless this release reads its manifest."""
    with FORMAT.reading_zip(path) as (_, manifest):
        _check_numbers(manifest)
        return int(manifest["run"]) + 1


def load_state(path: str | os.PathLike[str]) -> State:
    """Raises a StorageError unless the file is whole, and every item in it can be decoded."""
    with FORMAT.reading_zip(path) as (archive, manifest):
        _check_numbers(manifest)
        if manifest["format_version"] == 1:
            entries = enumerate(manifest["rings"])
            rings = [_read_ring(archive, str(number), ring, fragments_v1.from_saved) for number, ring in entries]
        else:
            rings = [_read_ring(archive, "ring", manifest["ring"], from_saved)]
        listed = 2 * sum(len(ring.fragments) + len(ring.kept) for ring in rings)
        held = sum(bool(_FRAGMENT_FILE.fullmatch(name)) for name in archive.namelist())
        if listed != held:
            raise ValueError(f"it holds {held} files of fragments, and its manifest lists {listed}")
        state = State(manifest["run"], manifest["weights_version"], manifest["ledger"], fragments_v1.merged(rings))
        if manifest["format_version"] == 1:
            return state._replace(replay_max_bytes=fragments_v1.least_byte_limit(state.ring))
        limit = manifest["replay_max_bytes"]
        return state._replace(
            episodes=_episodes_from_json(json.loads(archive.read("episodes.json"))),
            settings=dict(json.loads(archive.read("settings.json"))),
            replay_max_bytes=None if limit is None else stored_int(limit, "replay_max_bytes"),
            episodes_lack=manifest["episodes_lack"],
        )


def _read_ring(
    archive: zipfile.ZipFile, folder: str, ring: dict[str, Any], parse: Callable[[Any, bytes], Items]
) -> RingState:
    def read(kind: str) -> list[Items]:
        names = (f"{folder}/{kind}/{index}" for index in range(stored_int(ring[kind], kind)))
        return [parse(json.loads(archive.read(f"{name}.json")), archive.read(f"{name}.bin")) for name in names]

    fragments = read("fragments")
    kept = read("kept")
    share = None if ring.get("share") is None else fraction("share", ring["share"])
    if ring["random_state"] is None:
        return RingState(fragments, kept, None, share)
    version, words, spare = ring["random_state"]
    state = version, tuple(words), spare
    random.Random().setstate(state)  # Only a check: `setstate` raises for a damaged state.
    return RingState(fragments, kept, state, share)


def _episodes_to_json(episodes: Episodes) -> tuple[dict[str, object], str | None]:
    """Also returns why some of their details were left out, if any were."""
    details = []
    left_out = None
    for (path, _), (places, values) in episodes.details.items():
        listed = values.tolist() if values.dtype.kind == "O" else values
        try:
            details.append(encode_plain([list(path), places, listed], f"an episode's {'.'.join(map(str, path))}"))
        except StorageError as error:
            left_out = str(error)
    columns = {name: encode_plain(episodes.table[name], name) for name in _EPISODE_COLUMNS}
    return {"columns": columns, "details": details}, left_out


def _episodes_from_json(data: Mapping[str, Any]) -> Episodes:
    """Raises, with any kind of error, unless the episodes can be handed to the caller."""
    columns = decode_plain(data["columns"])
    table = np.zeros(len(columns["eps_id"]), RECORD)
    for name in _EPISODE_COLUMNS:
        table[name] = columns[name]
    details = {}
    for path, places, listed in decode_plain(data["details"]):
        values = np.array(listed, object) if isinstance(listed, list) else listed
        details[tuple(path), values.dtype.kind] = places, values
    episodes = Episodes(table, details)
    episodes.as_objects()  # Only a check: `as_objects` raises for damaged details.
    return episodes
