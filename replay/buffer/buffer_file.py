"""A saved replay buffer: a zip file of JSON and raw arrays. docs/replay-buffer-format.md describes it."""

import json
import operator
import os
import zipfile
from collections import Counter
from typing import NamedTuple, TypedDict

import numpy as np

from headrace.core.manifest import MANIFEST, Format
from headrace.core.nest import Array, RowSpec, Structure
from headrace.replay.buffer.contents import Contents
from headrace.replay.buffer.last_masks import encode_masks, masks_in
from headrace.replay.buffer.linking import AddCounts, UnlinkedStep
from headrace.replay.buffer.new_steps import OPTIONAL
from headrace.replay.buffer.options import BufferOptions
from headrace.replay.buffer.packing import NONE, Codecs
from headrace.replay.buffer.row_codec import RowCodec
from headrace.replay.buffer.row_store import RowStore
from headrace.replay.buffer.step_store import WAITING, StepStore
from headrace.replay.buffer.table import INDEX

FORMAT = Format("headrace-replay-buffer", 2, "a replay buffer")
_PIECE_BYTES = 1 << 20
_UNLINKED = "loose_ends"


class SavedBuffer(NamedTuple):
    options: BufferOptions
    random: np.random.Generator
    contents: Contents | None


class _SavedTable(TypedDict):
    rows: int
    structure: Structure
    leaves: list[tuple[str, tuple[int, ...], str]]


class _SavedContents(TypedDict):
    tables: dict[str, _SavedTable]
    added: tuple[int, int]
    kept: dict[str, int]
    full: bool
    optional: list[str]


def write_buffer(path: str | os.PathLike[str], saved: SavedBuffer) -> None:
    with FORMAT.writing_zip(path) as archive:
        manifest = FORMAT.manifest(
            options=saved.options._asdict(),
            random_state=saved.random.bit_generator.state,
            contents=None if saved.contents is None else _write_contents(archive, saved.contents),
        )
        # A Dict space's keys may be NumPy's integers.
        archive.writestr(MANIFEST, json.dumps(manifest, default=operator.index))


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        for piece in _pieces(array):
            member.write(piece.tobytes())


def _pieces(array: Array) -> list[Array]:
    """Views of a few rows each, so that no whole field is ever in memory twice."""
    return np.array_split(array, array.nbytes // _PIECE_BYTES + 1)


def _write_contents(archive: zipfile.ZipFile, contents: Contents) -> _SavedContents:
    occupancy = contents.occupancy
    _write_array(archive, "oldest_first", occupancy.oldest_first.as_array())
    linker = contents.store.linker
    unlinked = []
    for step in linker.unlinked.values():
        waiting_since = linker.waiting.get(step.slot) if step.is_tail else None
        unlinked.append((*step, *(waiting_since or (0, 0))))
    _write_array(archive, _UNLINKED, np.array(unlinked, INDEX))
    masks = contents.store.last_masks.by_slot
    _write_array(archive, "last_masks/slots", np.fromiter(masks, INDEX))
    with archive.open("last_masks/values", "w", force_zip64=True) as member:
        member.writelines(masks.values())
    tables = {name: _write_table(archive, name, table) for name, table in contents.store.tables.items()}
    return _SavedContents(
        tables=tables,
        added=contents.added,
        kept=occupancy.kept,
        full=occupancy.full,
        optional=contents.optional,
    )


def _write_table(archive: zipfile.ZipFile, name: str, table: RowStore) -> _SavedTable:
    for field in table.names:
        _write_array(archive, f"{name}/fields/{field}", table[field][: table.size])
    _write_array(archive, f"{name}/free", table.free.as_array())
    _write_array(archive, f"{name}/chunk_sizes", np.fromiter(map(len, table.pool.chunks), INDEX))
    with archive.open(f"{name}/chunks", "w", force_zip64=True) as member:
        member.writelines(table.pool.chunks)
    leaves = [(leaf.dtype.str, leaf.shape, leaf.storage) for leaf in table.codec.leaves.values()]
    return _SavedTable(rows=table.size, structure=table.codec.spec.structure, leaves=leaves)


def read_buffer(path: str | os.PathLike[str]) -> SavedBuffer:
    with FORMAT.reading_zip(path) as (archive, manifest):
        options = BufferOptions(**manifest["options"]).checked()
        random = np.random.default_rng()
        random.bit_generator.state = manifest["random_state"]
        if manifest["contents"] is None:
            return SavedBuffer(options, random, None)
        contents = _read_contents(archive, manifest["contents"], options, random, manifest["format_version"])
        return SavedBuffer(options, random, contents)


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _read_indices(archive: zipfile.ZipFile, name: str) -> Array:
    return np.frombuffer(archive.read(name), INDEX)


def _codec(saved: _SavedTable) -> RowCodec:
    dtypes = tuple(np.dtype(code) for code, _, _ in saved["leaves"])
    shapes = tuple(tuple(shape) for _, shape, _ in saved["leaves"])
    codec = RowCodec(RowSpec(saved["structure"], dtypes, shapes))
    storages = [storage for _, _, storage in saved["leaves"]]
    _require(storages == [leaf.storage for leaf in codec.leaves.values()], "an array is stored in an unknown way")
    return codec


def _read_contents(
    archive: zipfile.ZipFile, saved: _SavedContents, options: BufferOptions, random: np.random.Generator, version: int
) -> Contents:
    codecs = {name: _codec(table) for name, table in saved["tables"].items()}
    all_codecs = Codecs(codecs["steps"], codecs["observations"], codecs.get("states"))
    contents = Contents(all_codecs, options.limits, options.draw, random)
    store = contents.store
    for name, table in store.tables.items():
        _read_table(archive, name, table, saved["tables"][name]["rows"])
    contents.occupancy.oldest_first.push(_read_indices(archive, "oldest_first"))
    contents.occupancy.kept = Counter(saved["kept"])
    contents.occupancy.full = saved["full"]
    for slot, is_tail, episode, t, link, steps, batches in _read_indices(archive, _UNLINKED).reshape(-1, 7).tolist():
        waiting_since = AddCounts(steps, batches) if batches else None
        store.linker.hold(UnlinkedStep(slot, bool(is_tail), episode, t, link), waiting_since)
    contents.added = AddCounts(*saved["added"])
    contents.optional = saved["optional"]
    slots = store.steps.rows_in_use()
    _check(contents, slots)
    if version == 1:
        _move_masses_past_burn_in(store, slots, options.burn_in)
        _take_last_masks_from_observations(store, slots)
    else:
        _read_last_masks(archive, store, slots)
    contents.sum_tree.reserve(store.steps.size)
    contents.refresh_drawable(slots)
    return contents


def _move_masses_past_burn_in(store: StepStore, slots: Array, burn_in: int) -> None:
    """Version 1 holds a sequence's mass at its first step, and not at its first after the burn-in."""
    firsts = slots
    for _ in range(burn_in):
        firsts = np.where(firsts == NONE, NONE, store.steps["previous"][firsts])
    whole = firsts != NONE
    store.steps["mass"][slots[whole]] = store.steps["mass"][firsts[whole]]


def _take_last_masks_from_observations(store: StepStore, slots: Array) -> None:
    """Version 1 has no `last_masks`."""
    if not (store.has_masks and store.observations.codec.has("obs", "action_mask")):
        return
    lasts = slots[store.are_last(slots)]
    at_once = _PIECE_BYTES // max(store.observations.codec.row_bytes, 1) + 1
    for start in range(0, len(lasts), at_once):
        some = lasts[start : start + at_once]
        new_obs = store.observations.take(store.steps["new_obs"][some])["obs"]
        masks = masks_in(new_obs, store.steps.take(some)["action_mask"])
        if masks is not None:
            store.last_masks.hold(dict(zip(some.tolist(), encode_masks(masks), strict=True)))


def _read_last_masks(archive: zipfile.ZipFile, store: StepStore, slots: Array) -> None:
    owners = _read_indices(archive, "last_masks/slots")
    if not len(owners):
        return
    _require(store.has_masks and len(np.intersect1d(owners, slots)) == len(owners), "last_masks names unknown steps")
    size = len(encode_masks(store.steps.take(owners[:1])["action_mask"])[0])
    _require(archive.getinfo("last_masks/values").file_size == size * len(owners), "last_masks has the wrong length")
    with archive.open("last_masks/values") as member:
        store.last_masks.hold({slot: member.read(size) for slot in owners.tolist()})


def _read_table(archive: zipfile.ZipFile, name: str, table: RowStore, rows: int) -> None:
    for field in table.names:
        size = table.records.dtype[field].itemsize * rows
        _require(archive.getinfo(f"{name}/fields/{field}").file_size == size, f"{name}/{field} is not {size} bytes")
    table.allocate(rows)
    for field in table.names:
        with archive.open(f"{name}/fields/{field}") as member:
            for piece in _pieces(table[field][:rows]):
                piece[...] = np.frombuffer(member.read(piece.nbytes), piece.dtype).reshape(piece.shape)
    table.free.push(_read_indices(archive, f"{name}/free"))
    sizes = _read_indices(archive, f"{name}/chunk_sizes")
    _require(sizes.sum() == archive.getinfo(f"{name}/chunks").file_size, f"{name}/chunks has the wrong length")
    with archive.open(f"{name}/chunks") as member:
        table.hold_chunks(table.rows_in_use(), list(map(member.read, sizes.tolist())))


def _check(contents: Contents, slots: Array) -> None:
    """Refuses members that do not agree with one another. Zip's checksums have already ruled out damage within one."""
    store = contents.store
    occupancy = contents.occupancy
    steps = store.steps
    num_states = 0 if store.states is None else store.states.size
    bounds = {"next": (WAITING, steps.size), "previous": (NONE, steps.size), "state": (NONE, num_states)}
    bounds |= {"mass": (0, 10**281)} | dict.fromkeys(("obs", "new_obs"), (0, store.observations.size))
    for field, (least, stop) in bounds.items():
        values = steps[field][slots]
        _require(((values >= least) & (values < float(stop))).all(), f"steps/{field} is out of range")
    _require((steps["key"][slots] % store.key_stride == slots).all(), "its keys do not match its capacity")
    uses = np.bincount(
        np.concatenate([steps["obs"][slots], steps["new_obs"][slots]]), minlength=store.observations.size
    )
    _require(np.array_equal(uses, store.observations["uses"][: len(uses)]), "observations/uses is miscounted")
    queued = occupancy.oldest_first.as_array()
    unkept = len(slots) - occupancy.kept["steps"]
    _require(len(np.intersect1d(queued, slots)) == len(queued) == unkept, "oldest_first does not list its steps")
    _require(set(contents.optional) <= set(OPTIONAL), "it has an unknown optional column")
