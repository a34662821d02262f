import base64
import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import HeadraceError, Recorder, read_recording
from headrace.replay.recordings.summary import describe_recording

VERSION_1 = Path(__file__).parents[2] / "fixtures/recording_v1"
OBS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


def cell(value, protocol=5):
    data = value if isinstance(value, bytes) else pickle.dumps(value, protocol)
    return base64.b64encode(lz4.frame.compress(data)).decode()


def table_at(tmp_path, columns, schema=None):
    pq.write_table(pa.table(columns, schema), tmp_path / "theirs.parquet")
    return tmp_path


def lines_at(tmp_path, *records):
    (tmp_path / "theirs.json").write_text("".join(json.dumps(record) + "\n" for record in records))
    return tmp_path


def packed(array):
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def episode_at(tmp_path, observations):
    def buffer(data):
        return {"data": data, "lookback": 1, "finalized": False}

    state = {"id_": "e", "agent_id": None, "module_id": None, "is_terminated": True, "is_truncated": False}
    state |= {"observations": buffer(observations), "actions": buffer([9, 0, 1]), "rewards": buffer([9.0, 0.5, 1.5])}
    return table_at(tmp_path, {"item": [msgpack.packb(state | {"t_started": 5, "extra_model_outputs": {}})]})


@pytest.mark.parametrize("name", ["steps.parquet", "episodes.parquet", "steps.jsonl", "episodes.jsonl"])
def test_version_1_stays_readable(steps, read_all, assert_same, name):
    source = steps("nested")
    source.fragment(4), source.fragment(3)
    assert_same(read_all(VERSION_1 / name), source.expected(), any_order=name.startswith("episodes"))


@pytest.mark.parametrize(
    "name", ["steps.parquet", "tensors.parquet", "episodes.parquet", "steps.jsonl", "episodes.jsonl"]
)
def test_version_2_stays_readable(steps, read_all, assert_same, name):
    source = steps("nested" if name.endswith("jsonl") else "large nested")
    source.fragment(4), source.fragment(3)
    expected = source.expected() | {"agent_id": np.full(21, "solo")}
    assert_same(read_all(VERSION_1.with_name("recording_v2") / name), expected, any_order=name.startswith("episodes"))


def test_text_that_is_not_utf_8_is_told_to_be(tmp_path):
    (tmp_path / "a.jsonl").write_text((VERSION_1 / "steps.jsonl").read_text(), "utf-16")
    with pytest.raises(HeadraceError, match=r"a\.jsonl.*JSON Lines in UTF-8"):
        list(read_recording(tmp_path))


def test_a_later_version_is_refused(tmp_path):
    text = (VERSION_1 / "steps.jsonl").read_text().replace('"version": 1', '"version": 3')
    (tmp_path / "new.jsonl").write_text(text)
    with pytest.raises(HeadraceError, match=r"new\.jsonl.*version 3"):
        list(read_recording(tmp_path))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.jsonl", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.JSON", lambda text: ("\n" + text.replace("\n", "\n \n").rstrip()).encode()),
        ("a.jsonl.gz", lambda text: gzip.compress(text.encode())),
        ("a.jsonl.lz4", lambda text: lz4.frame.compress(text.encode())),
    ],
)
def test_how_text_was_saved_and_stray_files_change_nothing(tmp_path, read_all, assert_same, name, change):
    folder = tmp_path / ".hidden"
    (folder / "_temporary").mkdir(parents=True)
    (folder / name).write_bytes(change((VERSION_1 / "steps.jsonl").read_text()))
    for stray in (".DS_Store", "_SUCCESS", "._a.jsonl", "notes.txt", "_temporary/b.parquet"):
        (folder / stray).write_bytes(b"\0junk")
    assert_same(read_all(folder), read_all(VERSION_1 / "steps.jsonl"))


def test_files_are_read_in_the_order_of_their_numbers(tmp_path, read_all):
    for number in (10, 2, 1):
        (tmp_path / f"output_{number}.json").write_text(json.dumps({"rewards": [number]}))
    assert read_all(tmp_path)["rewards"].tolist() == [1, 2, 10]


def test_a_single_file_may_have_any_name(tmp_path, read_all, assert_same):
    for name in ("steps.parquet", "steps.jsonl"):
        assert_same(read_all(shutil.copy(VERSION_1 / name, tmp_path / "download")), read_all(VERSION_1 / name))


def test_a_wrong_path_fails_at_the_call(tmp_path):
    with pytest.raises(HeadraceError, match="does not exist"):
        read_recording(tmp_path / "absent")
    assert list(read_recording(tmp_path)) == []
    (tmp_path / "notes.txt").touch()
    with pytest.raises(HeadraceError, match=r"holds no \.parquet"):
        read_recording(tmp_path)


@pytest.mark.parametrize("name", ["steps.parquet", "episodes.parquet", "steps.jsonl"])
def test_a_truncated_file_is_named(tmp_path, name):
    data = (VERSION_1 / name).read_bytes()
    for size in (0, 3, len(data) // 2, len(data) - 2, data.index(b"\n") + 1):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(HeadraceError, match=name):
            list(read_recording(tmp_path))


def test_a_changed_pixel_is_noticed(tmp_path):
    with Recorder(tmp_path, compress_columns=[]) as recorder:
        recorder.write({"frame": np.full((2, 40, 40), ord("x"), np.uint8)})
    (path,) = tmp_path.rglob("*.parquet")
    path.write_bytes(path.read_bytes().replace(b"x" * 50, b"x" * 49 + b"y", 1))
    with pytest.raises(HeadraceError, match="checksum"):
        list(read_recording(tmp_path))


def test_a_large_file_comes_in_small_writable_batches(tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.write({"frame": np.zeros((400, 100, 100), np.uint8)})
    batches = list(read_recording(tmp_path))
    assert sum(batch.count for batch in batches) == 400
    assert all(batch.nbytes < 2 << 20 and batch["frame"].flags.writeable for batch in batches)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("array", [OBS, OBS.astype(">i2"), OBS > 5, np.asfortranarray(OBS), OBS.transpose(1, 0, 2)])
def test_rllibs_compressed_cells_are_decoded(tmp_path, read_all, protocol, array):
    found = read_all(table_at(tmp_path, {"obs": [cell(array, protocol)] * 2, "agent_id": [None, None]}))
    assert list(found) == ["obs"]
    np.testing.assert_array_equal(found["obs"], np.stack([array, array]), strict=True)


def test_cells_from_numpy_1_and_2_are_decoded(tmp_path, read_all):
    data = pickle.dumps(OBS, 3).replace(b"numpy._core", b"numpy.core")
    cells = [cell(data), cell(data.replace(b"numpy.core", b"numpy._core"))]
    np.testing.assert_array_equal(read_all(table_at(tmp_path, {"obs": cells}))["obs"], [OBS, OBS])


def test_a_pickle_runs_nothing(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(HeadraceError, match=r"theirs\.parquet.*mkdir"):
        list(read_recording(table_at(tmp_path, {"obs": [cell(MakesAFolder())]})))
    assert not (tmp_path / "made").exists()


def claiming(size):
    with lz4.frame.LZ4FrameCompressor() as compressor:
        return base64.b64encode(compressor.begin(source_size=size) + bytes(8)).decode()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (cell(np.array([1, "a"], object)), "dtype object"),
        (cell(np.zeros(1, [("a", object)])), "refused"),
        (cell("text"), "only NumPy arrays"),
        (claiming(1 << 45), "claims"),
        (cell(b"\x80\x04Nr\xff\xff\xff\x7f."), "claims"),
        (cell(b"\x80\x04\x8e" + (1 << 45).to_bytes(8, "little")), "bytes"),
        (cell(pickle.dumps(np.zeros(70_000, "u1"), 3).replace(b"J\x70\x11\x01\x00", b"J\xff\xff\xff\x7f")), "claims"),
    ],
    ids=["objects", "records", "text", "frame", "memo", "bytes", "shape"],
)
def test_any_other_cell_is_refused(tmp_path, bad, message):
    with pytest.raises(HeadraceError, match=rf"theirs\.json.*{message}"):
        list(read_recording(lines_at(tmp_path, {"obs": bad, "rewards": [0]})))


def test_rays_tensor_columns_get_their_shape(tmp_path, read_all):
    def write(shape):
        metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": json.dumps(shape)}
        schema = pa.schema([pa.field("obs", pa.large_list(pa.float32()), metadata=metadata)])
        return table_at(tmp_path, {"obs": OBS.reshape(4, 6).tolist()}, schema)

    np.testing.assert_array_equal(read_all(write([2, 3]))["obs"], OBS, strict=True)
    with pytest.raises(HeadraceError, match=r"theirs\.parquet"):
        read_all(write([10**6, 10**6]))


def test_rllibs_episodes_are_read_without_their_lookback(tmp_path, read_all, assert_same):
    expected = {"eps_id": ["e", "e"], "t": [5, 6], "obs": OBS[1:3], "new_obs": OBS[2:], "actions": [0, 1]}
    expected |= {"rewards": [0.5, 1.5], "terminateds": [False, True], "truncateds": [False, False]}
    found = read_all(episode_at(tmp_path, list(map(packed, OBS))))
    assert_same(found, {name: np.array(value) for name, value in expected.items()})


@pytest.mark.parametrize("change", [{b"kind": b"O"}, {b"type": "|O"}, {b"shape": [1 << 40, 1 << 40]}])
def test_objects_and_absurd_sizes_in_msgpack_are_refused(tmp_path, change):
    with pytest.raises(HeadraceError, match=r"theirs\.parquet.*(refused|claims)"):
        list(read_recording(episode_at(tmp_path, [packed(OBS[0]) | change] * 4)))


BATCH = {"obs": OBS[:2].tolist(), "actions": [0, 1], "rewards": [0.5, 1.0], "dones": [False, True], "infos": [{}, {}]}


@pytest.mark.parametrize(
    "records",
    [
        [BATCH | {"type": "SampleBatch"}],
        [BATCH | {"obs": cell(OBS[:2]), "rewards": cell(np.array([0.5, 1.0])), "seq_lens": [2]}],
        [BATCH | {"obs": [cell(OBS[0]), cell(OBS[1])]}],
        [{"type": "MultiAgentBatch", "count": 2, "policy_batches": {"p": BATCH}}],
        [{name: [value[row]] for name, value in BATCH.items()} for row in range(2)],
        [{name: value[row] for name, value in BATCH.items()} | {"agent_id": None} for row in range(2)],
        [{name: value[row] for name, value in BATCH.items()} | {"obs": cell(OBS[row])} for row in range(2)],
    ],
)
def test_rllibs_older_json_forms_give_the_same_rows(tmp_path, read_all, records):
    found = {name: value.tolist() for name, value in read_all(lines_at(tmp_path, *records)).items()}
    assert found.pop("module_id", None) == (["p", "p"] if "count" in records[0] else None)
    flags = {"terminateds": [False, True], "truncateds": [False, False]}
    assert found == {name: BATCH[name] for name in ("obs", "actions", "rewards")} | flags


@pytest.mark.parametrize(("column", "value"), [("actions", "n/a"), ("actions", None), ("rewards", "0.5")])
def test_a_value_that_is_no_number_is_named(tmp_path, column, value):
    with pytest.raises(HeadraceError, match=rf"theirs\.json.*{column}"):
        list(read_recording(lines_at(tmp_path, BATCH | {column: [1, value]})))


def test_an_edited_value_is_not_rounded_to_fit(tmp_path):
    (tmp_path / "a.jsonl").write_text((VERSION_1 / "steps.jsonl").read_text().replace('"actions":1', '"actions":1.5'))
    with pytest.raises(HeadraceError, match="actions"):
        list(read_recording(tmp_path))


@pytest.mark.parametrize("episodes", [False, True])
def test_the_summary_sums_interleaved_episodes_over_files(tmp_path, steps, episodes):
    source = steps("nested", num_envs=2, episode_length=lambda eps_id: 5 + eps_id)
    with Recorder(tmp_path, max_rows_per_file=2 if episodes else 7, write_episodes=episodes) as recorder:
        for _ in range(4):
            recorder.write(source.fragment(3))
    summary, files = describe_recording(tmp_path), list(tmp_path.rglob("*.parquet"))
    assert summary.pop("columns")["obs/eye/left"] == {"dtype": "uint8", "shape": [3, 5, 7]}
    assert json.loads(json.dumps(summary)) == {
        "steps": 24,
        "episodes": 3,
        "return_mean": (2.5 + 3.75 + 5.25) / 3,
        "return_min": 2.5,
        "return_max": 5.25,
        "files": len(files),
        "bytes": sum(path.stat().st_size for path in files),
    }
