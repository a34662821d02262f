"""Fuzz targets for what is stored. Each gives a function that runs one case, and the error that counts as a refusal."""

import base64
import io
import json
import pickle
import shutil
import zipfile
from collections import namedtuple
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces

import headrace
from headrace.aggregator.decoding import decode
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.saving import state
from headrace.aggregator.serving.packing import Packer
from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.core.interfaces import LeagueFacts
from headrace.policies.storage.spill_file import SpillFile
from headrace.policies.storage.state_file import read_state, write_state
from headrace.replay.ring import ReplayRing, RingState
from tests.fuzz.mutations import damage, flip, garble, mutate
from tests.policies.test_policy_map import spill_files as open_spill_files
from tests.replay.recordings.conftest import Steps
from tests.support import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD = FIXTURES / "recording_v1"
Moments = namedtuple("Moments", "mean variance")


def rows_in(path):
    return dict(headrace.SampleBatch.concat_samples(headrace.read_recording(path)))


def reads(path, data):
    path.write_bytes(data)
    for batch in headrace.read_recording(path):
        assert all(leaf.dtype != object and len(leaf) == batch.count for leaf in nest.leaves(dict(batch)))


def recorded(folder, **options):
    source = Steps("nested")
    with headrace.Recorder(folder, **options) as recorder:
        recorder.write(source.fragment(4))
    return next(path for path in folder.rglob("*") if path.is_file())


def refused_or_the_same(folder, paths, spoil):
    seeds = [(folder / f"spoiled{path.suffix}", path.read_bytes(), rows_in(path)) for path in paths]

    def case(rng):
        path, data, expected = rng.choice(seeds)
        path.write_bytes(spoil(rng, data))
        assert_same(rows_in(path), expected)

    return case, StorageError


def recordings(folder):
    formats = [{"write_method": m, "write_episodes": e} for m in ("parquet", "json") for e in (False, True)]
    return refused_or_the_same(folder, [recorded(folder / str(n), **x) for n, x in enumerate(formats)], damage)


def old_parquet_bits(folder):
    """One bit, mostly in the footer."""

    def spoil(rng, data):
        return flip(rng, data, rng.choice([0, footer_start(data)]))

    return refused_or_the_same(folder, sorted(OLD.glob("*.parquet")), spoil)


def parquet(folder):
    """Without any checksum, so values may change."""
    pq.write_table(pq.read_table(OLD / "steps.parquet"), folder / "again.parquet", compression=None)
    seeds = [path.read_bytes() for path in (OLD / "steps.parquet", OLD / "episodes.parquet", folder / "again.parquet")]
    seeds.append(without_checksums((FIXTURES / "recording_v2/steps.parquet").read_bytes()))
    return lambda rng: reads(folder / "a.parquet", garble(rng, rng.choice(seeds))), StorageError


def pixels(folder):
    """Any shape must come back, as a list or as a binary cell."""

    def case(rng):
        shape = [rng.choice([1, 2, 7, 33]), *[rng.choice([1, 3, 8, 9, 21, 64]) for _ in range(rng.randint(1, 3))]]
        images = np.random.default_rng(rng.getrandbits(32)).integers(rng.choice([1, 2, 256]), size=shape, dtype="u1")
        images = rng.choice([images, images[::-1], np.asfortranarray(images)])
        value = rng.choice([images, {"a": images, "b": (images[:, :1], images)}])
        kwargs = {"compression": rng.choice(["zstd", "snappy", "lz4", None]), "row_group_size": rng.randint(3, 40)}
        shutil.rmtree(folder / "out", ignore_errors=True)
        with headrace.Recorder(folder / "out", write_method_kwargs=kwargs) as recorder:
            recorder.write({"frame": value})
        (path,) = folder.rglob("*.parquet")
        assert_same(rows_in(path)["frame"], value)
        path.write_bytes(without_checksums(path.read_bytes()))
        assert_same(rows_in(path)["frame"], value)

    return case, ()


def footer_start(data):
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


def without_checksums(data):
    return data[: footer_start(data) - 16] + data[footer_start(data) :]


def as_cell(data):
    return base64.b64encode(lz4.frame.compress(data)).decode()


def pickled_cells(folder):
    array = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    values = [array, np.asfortranarray(array), {"a": array > 3, "b": (array.astype("U3"), array.transpose(1, 0, 2))}]
    pickles = [pickle.dumps(value, protocol) for value in values for protocol in (3, 4, 5)]

    def case(rng):
        data = rng.choice(pickles)
        in_frame = base64.b64encode(garble(rng, lz4.frame.compress(data))).decode()
        cell = in_frame if rng.random() < 0.2 else as_cell(garble(rng, data))
        reads(folder / "a.json", json.dumps({"obs": cell, "rewards": [0, 1]}).encode())

    return case, StorageError


def episode_cells(folder):
    table = pq.read_table(OLD / "episodes.parquet")
    cells = table["item"].to_pylist()

    def case(rng):
        cell = rng.choice(cells)
        try:
            cell = garble(rng, cell) if rng.random() < 0.4 else msgpack.packb(mutate(rng, msgpack.unpackb(cell)))
        except OverflowError:  # msgpack has no such number.
            return
        sink = io.BytesIO()
        pq.write_table(pa.table({"item": [cell]}, metadata=rng.choice([None, table.schema.metadata])), sink)
        reads(folder / "a.parquet", sink.getvalue())

    return case, StorageError


def json_lines(folder):
    batch = {
        "obs": [[0.5], [1.5]],
        "actions": [0, 1],
        "rewards": [0.5, 1.0],
        "dones": [False, True],
        "x": {"y": [1, 2]},
    }
    seeds = [list(map(json.loads, path.read_text().splitlines()[:3])) for path in sorted(OLD.glob("*.jsonl"))]
    seeds += [[batch], [{"policy_batches": {"p": batch}}], [{"obs": {"a": 1}, "rewards": 0.5, "eps_id": "e"}] * 2]

    def case(rng):
        records, in_bytes = rng.choice(seeds), rng.random() < 0.3
        records = records if in_bytes else [mutate(rng, records[0]), *records[1:]]
        data = "\n".join(map(json.dumps, records)).encode()
        reads(folder / "a.jsonl", garble(rng, data) if in_bytes else data)

    return case, StorageError


def saved_state(path):
    """With small arrays, compressed and raw blocks, a kept fragment with a share, policies, teams and groups."""
    packer = Packer("w", 3)
    team = {name: Steps().fragment(3) for name in "cd"}
    for part in team.values():
        part["team"] = np.arange(part.count) // 3
    kept, *fragments = [
        packer.pack(Steps("nested").fragment(3), 0),
        packer.pack(Steps("large image", num_envs=1).fragment(3), 1),
        packer.pack(headrace.MultiAgentBatch({"a": Steps().fragment(3), "b": Steps("scalar").fragment(3)}), 2),
        packer.pack(headrace.MultiAgentBatch(team), 2, league=LeagueFacts(in_teams=True)),
        packer.pack(headrace.SampleBatch({"group": np.arange(9) // 5}, lengths=[2, 3, 4]), 2),
    ]
    ring = RingState(fragments, [kept], ReplayRing(8, seed=0).state().random_state, 0.5)
    ledger = Ledger().state() | {"episodes": [(1.5, 3)], "timesteps": [(1, 30)]}
    state.save_state(path, state.State(1, 2, ledger, ring))
    return path


def used(path):
    """All that a stream does with a state."""
    run, loaded = state.run_after(path), state.load_state(path)
    (ledger := Ledger()).restore(loaded.ledger)
    ledger.stats()
    ring = loaded.ring
    ReplayRing(8).load(ring)
    found = [np.int64(run), np.int64(loaded.weights_version), json.dumps(loaded.ledger)]
    found.append(str((ring.random_state, ring.share)))
    for item in (item for fragment in (*ring.kept, *ring.fragments) for item in fragment.singly()):
        batch = decode([item])
        by_policy = {"": batch} if isinstance(batch, headrace.SampleBatch) else batch
        found.append([item.steps, {policy_id: part.parts for policy_id, part in by_policy.items()}])
    return found


def state_bytes(folder):
    paths = [saved_state(folder / "state"), FIXTURES / "aggregator_state_v1.zip"]
    seeds = [(path.read_bytes(), used(path)) for path in paths]

    def case(rng):
        data, expected = rng.choice(seeds)
        in_directory = rng.random() < 0.4
        (folder / "a").write_bytes(flip(rng, data, data.index(b"PK\1\2")) if in_directory else damage(rng, data))
        assert_same(used(folder / "a"), expected)

    return case, StorageError


def state_contents(folder):
    seeds = []
    for path in (saved_state(folder / "state"), FIXTURES / "aggregator_state_v1_teams.zip"):
        with zipfile.ZipFile(path) as archive:
            seeds.append({name: archive.read(name) for name in archive.namelist()})

    def spoiled_text(rng, text):
        return json.dumps(mutate(rng, json.loads(text)))

    def case(rng):
        members = rng.choice(seeds)
        name = rng.choice(list(members))
        if name.endswith(".bin"):
            spoiled = garble(rng, members[name])
        elif "layouts" in (index := json.loads(members[name])) and rng.random() < 0.3:
            spoiled = json.dumps(index | {"layouts": [spoiled_text(rng, text) for text in index["layouts"]]})
        elif "policies" in index and rng.random() < 0.3:
            policies = [one | {"layout": spoiled_text(rng, one["layout"])} for one in index["policies"]]
            spoiled = json.dumps(index | {"policies": policies})
        else:
            spoiled = json.dumps(mutate(rng, index))
        with zipfile.ZipFile(folder / "a", "w") as archive:
            for member, data in (members | {name: spoiled}).items():
                archive.writestr(member, data)
        used(folder / "a")

    return case, StorageError


BUFFERS = sorted(FIXTURES.glob("replay_buffer_v*.zip"))


def drawn_from(path):
    buffer = headrace.ReplayBuffer.load(path)
    return [repr(buffer), len(buffer), buffer.nbytes, buffer.sample(20).parts if buffer.num_drawable else None]


def buffer_bytes(folder):
    seeds = [(path.read_bytes(), drawn_from(path)) for path in BUFFERS]

    def case(rng):
        data, expected = rng.choice(seeds)
        (folder / "a").write_bytes(damage(rng, data))
        assert_same(drawn_from(folder / "a"), expected)

    return case, StorageError


def saved_checkpoint(folder):
    observations = spaces.Dict(a=spaces.Box(-1, np.array([1.0, np.inf], "f4")), b=spaces.MultiDiscrete([2, 3]))
    config = {
        "connectors": [headrace.connectors.FlattenObservations(), headrace.connectors.NormalizeObservations()],
        "hidden_sizes": (4, 3),
    }
    config |= {"seed": 0}
    with headrace.PolicyMap() as league:
        league.create_policy("a", headrace.MLPPolicy, observations, spaces.Discrete(2), config)
        league.create_policy("b", headrace.RandomPolicy, spaces.Tuple([spaces.Text(3)]), spaces.Box(0, 1, (2,)))
        headrace.save_policies(folder, league)
    return {path: path.read_bytes() for path in sorted(folder.iterdir())}


def parsed(folder):
    config, specs, states = headrace.parse_policy_specs_from_checkpoint(folder)
    return [json.dumps([config, {name: spec.serialize() for name, spec in specs.items()}]), states]


def checkpoint_bytes(folder):
    files, expected = saved_checkpoint(folder), parsed(folder)

    def case(rng):
        path = rng.choice([*files, folder / "manifest.json"])
        path.write_bytes(damage(rng, files[path]))
        try:
            assert_same(parsed(folder), expected)
        finally:
            path.write_bytes(files[path])

    return case, StorageError


def checkpoint_manifest(folder):
    """Without its checksum, which is optional."""
    manifest = json.loads(saved_checkpoint(folder)[path := folder / "manifest.json"])
    del manifest["crc32"]

    def case(rng):
        if rng.random() < 0.4:
            path.write_bytes(flip(rng, json.dumps(manifest).encode()))
            headrace.load_policies_from_checkpoint(folder)
        else:
            path.write_text(json.dumps(mutate(rng, manifest)))
            headrace.parse_policy_specs_from_checkpoint(folder)

    return case, StorageError


POLICY_STATE = {
    "w": np.linspace(0, 1, 9000, dtype=np.float32).reshape(90, 100),
    "odd": (np.array(["ab"]), np.float16(2), np.array([1j]), b"\0", float("inf"), None),
    "nested": [{1: np.arange(3)}, "text"],
}


def spill_files(folder):
    spilled = SpillFile(folder)
    block = spilled.write(POLICY_STATE, "the state")
    (path,) = open_spill_files(folder)
    data = path.read_bytes()

    def case(rng):
        path.write_bytes(damage(rng, data))
        assert_same(spilled.read(block, "the state"), POLICY_STATE)

    return case, StorageError


def state_encoding(folder):
    write_state(path := folder / "state", POLICY_STATE | {"named": Moments(0.5, 2.0)}, "the state")
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])

    def case(rng):
        key = rng.choice(["state", "state", "named_tuples", None])
        inner = key and {key: json.dumps(mutate(rng, json.loads(header["__metadata__"][key])))}
        text = json.dumps(header | {"__metadata__": header["__metadata__"] | inner} if key else mutate(rng, header))
        path.write_bytes(len(text).to_bytes(8, "little") + text.encode() + data[end:])
        read_state(path)

    return case, StorageError


TARGETS = {
    target.__name__: target
    for target in (
        recordings,
        old_parquet_bits,
        parquet,
        pixels,
        pickled_cells,
        episode_cells,
        json_lines,
        state_bytes,
        state_contents,
        buffer_bytes,
        checkpoint_bytes,
        checkpoint_manifest,
        spill_files,
        state_encoding,
    )
}
