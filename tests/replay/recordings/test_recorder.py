import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import HeadraceError, MultiAgentBatch, Recorder, SampleBatch, read_recording
from headrace.core import nest
from headrace.replay.recordings.episodes import joiner as episodes
from headrace.replay.recordings.recorder import new_run_id

FORMATS = [{"write_method": m, "write_episodes": e} for m in ("parquet", "json") for e in (False, True)]
every_format = pytest.mark.parametrize("options", FORMATS, ids=["parquet", "episodes", "json", "json-episodes"])


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@every_format
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    space=st.sampled_from(["vector", "scalar", "image", "nested"]),
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    max_rows=st.none() | st.integers(1, 60),
    flush_after=st.integers(0, 5),
)
def test_rows_read_back_equal_rows_sampled(
    steps, read_all, assert_same, options, space, lengths, max_rows, flush_after
):
    source = steps(space)
    with tempfile.TemporaryDirectory() as folder:
        with Recorder(folder, max_rows_per_file=max_rows, **options) as recorder:
            for index, length in enumerate(lengths):
                recorder.write(source.fragment(length))
                if index == flush_after:
                    recorder.flush()
        recorder.close()
        assert recorder.stats() == {"recording_buffer_size": 0}
        assert_same(read_all(folder), source.expected(), any_order=options["write_episodes"])


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    lengths=st.lists(st.integers(10, 45), min_size=1, max_size=3),
    episode_length=st.integers(15, 50),
    max_rows=st.integers(7, 100),
    options=st.sampled_from(
        [
            {},
            {"compress_columns": ["new_obs"]},
            {"write_tensors": True},
            {"to_rows": lambda rows: rows | {"new_obs": rows["new_obs"].copy()}},
            {"write_method_kwargs": {"row_group_size": 9}},
            {"write_method_kwargs": {"use_dictionary": True}},
        ]
    ),
    replayed=st.booleans(),
)
def test_large_images_have_their_true_successors(
    steps, read_all, assert_same, lengths, episode_length, max_rows, options, replayed
):
    source = steps("large image", num_envs=2, episode_length=lambda eps_id: episode_length + eps_id % 2)
    with tempfile.TemporaryDirectory() as folder:
        with Recorder(folder, max_rows_per_file=max_rows, **options) as recorder:
            for length in lengths:
                batch = source.fragment(length)
                batch["replayed"] = replayed & (batch["eps_id"] == 1)
                recorder.write(batch)
                batch["obs"][...] = 0
        expected = source.expected()
        assert_same(read_all(folder), nest.take(expected, ~(replayed & (expected["eps_id"] == 1))))


@every_format
def test_odd_columns_keep_their_dtypes_and_shapes(tmp_path, steps, read_all, assert_same, options):
    source = steps(num_envs=1)
    batch = source.fragment(2)
    odd = {
        "floats": np.array([[np.nan, np.inf], [-np.inf, 1e-300]]),
        "huge": np.array([2**64 - 1, 0], np.uint64),
        "text": np.array(["BCJNG\0é", ""], "U9"),
        "bytes": np.array([[b"\xff\0a"], [b""]]),
        "mask": np.array([[[True], [False]], [[False], [True]]]),
        "strided": np.arange(12, dtype=np.int8).reshape(6, 2).T,
        "hollow": np.zeros((2, 0, 3), np.float32),
        "numbered": {1: np.zeros(2), 0: (np.ones(2, np.uint16), ())},
        "state": (),
    }
    batch.update(odd)
    with Recorder(tmp_path, **options) as recorder:
        recorder.write(batch)
    assert_same(read_all(tmp_path), source.expected() | odd)


@pytest.mark.parametrize(("remaining", "sizes"), [(True, [10, 10, 10, 10, 5]), (False, [10, 10, 10, 10])])
def test_files_fill_to_the_limit_and_sort_in_order(tmp_path, steps, remaining, sizes):
    source = steps()
    options = {"env_name": "ALE/Pong-v5", "run_id": "run", "worker_index": 7, "write_remaining_data": remaining}
    with Recorder(tmp_path, max_rows_per_file=10, **options) as recorder:
        for _ in range(3):
            recorder.write(source.fragment(5))
    assert [pq.read_metadata(path).num_rows for path in files_in(tmp_path)] == sizes
    assert {path.parent for path in files_in(tmp_path)} == {tmp_path / "ALE-Pong-v5/run/worker-00007"}


def test_a_rerun_under_the_same_names_adds_to_the_recording(tmp_path, steps, read_all, assert_same):
    source = steps()
    for _ in range(3):
        with Recorder(tmp_path, run_id="same", max_rows_per_file=4) as recorder:
            recorder.write(source.fragment(3))
    assert_same(read_all(tmp_path), source.expected())


def test_run_ids_are_unique_and_sort_by_time():
    ids = [new_run_id() for _ in range(200)]
    assert len(set(ids)) == 200
    assert ids[0] < ids[100] < ids[199]


def test_an_unused_recorder_leaves_no_file_and_a_closed_one_refuses(tmp_path, steps):
    with Recorder(tmp_path) as recorder:
        recorder.write({})
        recorder.flush()
    assert not files_in(tmp_path)
    with pytest.raises(HeadraceError, match="closed"):
        recorder.write(steps().fragment(1))


def test_the_batch_stays_the_callers(tmp_path, steps, read_all, assert_same):
    source = steps("nested")
    plain, compressed = source.fragment(4), source.fragment(40).compress()
    size = compressed.nbytes
    with Recorder(tmp_path) as recorder:
        recorder.write(plain)
        recorder.write(compressed)
        assert compressed.nbytes == size
        assert "new_obs" not in plain
        for leaf in nest.leaves([dict(plain), plain.bootstrap_obs, plain.final_obs]):
            leaf[...] = 0
        assert recorder.buffer_size == 132
    assert_same(read_all(tmp_path), source.expected())


def test_replayed_rows_are_not_new_steps(tmp_path, steps, read_all, assert_same):
    source = steps()
    batch = source.fragment(4)
    batch["replayed"] = np.repeat([False, True, False], 4)
    with Recorder(tmp_path) as recorder:
        recorder.write(batch)
    assert_same(read_all(tmp_path), nest.take(source.expected(), ~batch["replayed"]))


def test_ids_that_a_batch_lacks_are_null(tmp_path, read_all):
    with Recorder(tmp_path) as recorder:
        recorder.write({"obs": [1, 2], "new_obs": [2, 3], "actions": [0, 1], "rewards": [0.5, 1.0]})
    row = pq.read_table(files_in(tmp_path)[0]).to_pylist()[0]
    assert [name for name, value in row.items() if value is None] == ["eps_id", "t", "agent_id", "weights_version"]
    assert sorted(read_all(tmp_path)) == ["actions", "module_id", "new_obs", "obs", "rewards"]


@every_format
def test_policies_with_different_spaces_record_without_padding(tmp_path, steps, assert_same, options):
    sources = {"hunter": steps("vector"), "prey": steps("nested")}
    agents = {"hunter": np.repeat(["a", "bb", "ccc"], 4), "prey": np.repeat([5, 6, 7], 4)}
    valid = np.tile([True, True, True, False], 3)
    with Recorder(tmp_path, **options) as recorder:
        for _ in range(2):
            batch = MultiAgentBatch({name: source.fragment(4) for name, source in sources.items()})
            for name, part in batch.items():
                part.update(agent_id=agents[name], valid=valid)
            recorder.write(batch)
    for name, source in sources.items():
        found = SampleBatch.concat_samples(x for x in read_recording(tmp_path) if x["module_id"][0] == name)
        expected = source.expected() | {"agent_id": np.tile(agents[name], 2), "module_id": np.full(24, name)}
        assert_same(dict(found), nest.take(expected, np.tile(valid, 2)), any_order=True)


def test_a_change_of_columns_starts_a_new_file(tmp_path):
    batches = [{"rewards": [1.0]}, {"rewards": [2], "x": ["a"]}, {"rewards": [3], "x": ["long"]}, {"rewards": [4.0]}]
    with Recorder(tmp_path) as recorder:
        for batch in batches:
            recorder.write(batch)
    found = list(read_recording(tmp_path))
    assert [batch["rewards"].tolist() for batch in found] == [[1.0], [2, 3], [4.0]]
    assert found[1]["x"].tolist() == ["a", "long"]


def test_to_rows_decides_what_is_recorded(tmp_path, steps, read_all, assert_same):
    def paying(rows):
        return {"seen": rows["new_obs"][rows["rewards"] > 0]}

    source = steps()
    with Recorder(tmp_path, to_rows=paying) as recorder:
        for length in (1, 6):
            recorder.write(source.fragment(length))
    assert pq.read_schema(files_in(tmp_path)[0]).names == ["seen"]
    assert_same(read_all(tmp_path), paying(source.expected()))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_episodes_are_joined_across_fragments_and_files_that_end_by_time(tmp_path, steps):
    source = steps("image", episode_length=lambda eps_id: 900)
    with Recorder(tmp_path, write_episodes=True, max_seconds_per_file=1e-6) as recorder:
        for _ in range(3):
            recorder.write(source.fragment(400))
        wait_until(lambda: recorder.buffer_size == 3 * 300)
    found = [(x.count, bool(x["terminateds"][-1] | x["truncateds"][-1])) for x in read_recording(tmp_path)]
    assert found == [(900, True)] * 3 + [(300, False)] * 3


@every_format
@pytest.mark.parametrize("remaining", [True, False])
@pytest.mark.parametrize("dropped", [(), ("t",), ("eps_id", "t")])
def test_flush_stores_every_step_and_episodes_read_back_whole(
    tmp_path, steps, read_all, assert_same, options, remaining, dropped
):
    source = steps(num_envs=1 if "eps_id" in dropped else 3, episode_length=lambda eps_id: 10)
    with Recorder(tmp_path, write_remaining_data=remaining, **options) as recorder:
        for length in (4, 3, 5, 8):
            batch = source.fragment(length)
            for name in dropped:
                del batch[name]
            recorder.write(batch)
            recorder.flush()
            assert recorder.buffer_size == 0
            np.testing.assert_array_equal(*(np.sort(x["obs"], 0) for x in (read_all(tmp_path), source.expected())))
    episodes = list(read_recording(tmp_path, by_episode=True))
    assert len(episodes) == len(set(source.expected()["eps_id"]))
    for episode in episodes:
        assert (episode["rewards"] * 4).tolist() == list(range(10))
        assert (episode["terminateds"] | episode["truncateds"]).tolist() == [False] * 9 + [True]


@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_file_ends_by_time_though_no_more_steps_come(tmp_path, steps, read_all, assert_same, method):
    source = steps()
    with Recorder(tmp_path, write_method=method, max_seconds_per_file=0.05) as recorder:
        for _ in range(2):
            recorder.write(source.fragment(3))
            wait_until(lambda: recorder.buffer_size == 0)
            assert_same(read_all(tmp_path), source.expected())
    assert len(files_in(tmp_path)) == 2


@pytest.mark.parametrize("limit", ["_MOST_PIECE_BYTES", "_MOST_KEPT_BYTES"])
def test_an_endless_episode_is_written_in_pieces(tmp_path, monkeypatch, steps, read_all, assert_same, limit):
    monkeypatch.setattr(episodes, limit, 10_000)
    source = steps(num_envs=1, episode_length=lambda eps_id: -1)
    with Recorder(tmp_path, write_episodes=True, max_seconds_per_file=1e-6) as recorder:
        for _ in range(20):
            recorder.write(source.fragment(40))
            wait_until(lambda: recorder.buffer_size <= 120)
    assert_same(read_all(tmp_path), source.expected())


@pytest.mark.parametrize(
    "kwargs",
    [{"compression": codec} for codec in ("zstd", "lz4", "snappy", "gzip", "brotli", None)]
    + [{"compression_level": 5, "row_group_size": 1}, {"data_page_version": "2.0"}],
)
def test_other_tools_read_the_images(tmp_path, steps, read_all, assert_same, kwargs):
    source = steps("nested")
    with Recorder(tmp_path, write_method_kwargs=kwargs) as recorder:
        recorder.write(source.fragment(7))
    expected, (path,) = source.expected(), files_in(tmp_path)
    images = expected["new_obs"]["eye"]["left"].reshape(21, -1).tolist()
    found = duckdb.sql(f"select new_obs.eye.left, t from '{path}'").fetchall()
    assert found == list(zip(images, expected["t"].tolist(), strict=True))
    assert [cell["eye"]["left"].tolist() for cell in pd.read_parquet(path)["new_obs"]] == images
    assert_same(read_all(path), expected)


def test_write_tensors_makes_large_arrays_arrow_tensors(tmp_path, read_all):
    images = np.random.default_rng(0).integers(0, 256, (30, 3, 19, 21), np.uint8)
    with Recorder(tmp_path, write_tensors=True, write_method_kwargs={"row_group_size": 10}) as recorder:
        recorder.write({"frame": images})
    file = pq.ParquetFile(files_in(tmp_path)[0], page_checksum_verification=True)
    assert file.num_row_groups == 3
    np.testing.assert_array_equal(file.read()["frame"].combine_chunks().to_numpy_ndarray(), images, strict=True)
    np.testing.assert_array_equal(read_all(tmp_path)["frame"], images, strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "f4", "f8"])
def test_a_large_array_is_one_binary_cell_that_numpy_reads(tmp_path, read_all, dtype):
    arrays = np.random.default_rng(0).integers(0, 3, (5, 32, 32)).astype(dtype)
    arrays[:, -1] = 0  # Zeros at the end of a cell are no padding.
    columns = {"frame": arrays, "vector": arrays.reshape(5, -1)[:, ::-1], "short": arrays.reshape(5, -1)[:, 1:]}
    with Recorder(tmp_path) as recorder:
        recorder.write(columns)
    row = pq.read_table(tmp_path).to_pylist()[3]
    np.testing.assert_array_equal(np.frombuffer(row["frame"], dtype).reshape(32, 32), arrays[3])
    assert (type(row["vector"]), type(row["short"])) == (bytes, list)
    for name, expected in columns.items():
        np.testing.assert_array_equal(read_all(tmp_path)[name], expected, strict=True)


def test_duckdb_reads_large_images_as_blobs(tmp_path, steps):
    source = steps("large image", episode_length=lambda eps_id: 30)
    with Recorder(tmp_path) as recorder:
        recorder.write(source.fragment(40))
    found = duckdb.sql(f"select obs, new_obs from '{files_in(tmp_path)[0]}'").fetchnumpy()
    for name, cells in found.items():
        np.testing.assert_array_equal(
            [np.frombuffer(cell, np.uint8) for cell in cells], source.expected()[name].reshape(120, -1)
        )


def test_json_lines_are_plain_rows(tmp_path, steps):
    with Recorder(tmp_path, write_method="json") as recorder:
        recorder.write(steps().fragment(2))
    rows = [json.loads(line) for line in files_in(tmp_path)[0].read_text().splitlines()]
    assert [(row["eps_id"], row["t"]) for row in rows] == [(0, 0), (3, 0), (1, 0), (1, 1), (2, 0), (2, 1)]


def test_compress_columns_picks_the_columns_with_a_codec(tmp_path, steps):
    with Recorder(tmp_path, compress_columns=["obs", "rewards"]) as recorder:
        recorder.write(steps("image").fragment(3))
    group = pq.read_metadata(files_in(tmp_path)[0]).row_group(0)
    columns = [group.column(index) for index in range(group.num_columns)]
    assert {x.path_in_schema.split(".")[0] for x in columns if x.compression == "ZSTD"} == {"obs", "new_obs", "rewards"}
    with Recorder(tmp_path, compress_columns=["ops"]) as recorder, pytest.warns(UserWarning, match="ops"):
        recorder.write(steps().fragment(1))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_rows_per_fil": 3}, TypeError, "Did you mean 'max_rows_per_file'"),
        ({"max_rows_per_file": 0}, ValueError, "max_rows_per_file"),
        ({"max_seconds_per_file": 0}, ValueError, "max_seconds_per_file"),
        ({"write_method": "csv"}, ValueError, "write_method"),
        ({"write_method_kwargs": {"compression": "rar"}}, ValueError, "write_method_kwargs"),
        ({"write_method_kwargs": {"speed": 1}}, ValueError, "write_method_kwargs"),
        ({"write_method_kwargs": {"row_group_size": -1}}, ValueError, "row_group_size"),
        ({"write_method": "json", "write_method_kwargs": {"indent": 2}}, ValueError, "indent"),
        ({"write_episodes": "yes"}, TypeError, "write_episodes"),
        ({"write_tensors": "yes"}, TypeError, "write_tensors"),
        ({"compress_columns": "obs"}, TypeError, "compress_columns"),
        ({"filesystem": "ftp"}, ValueError, "filesystem"),
        ({"filesystem": 3}, TypeError, "filesystem"),
        ({"filesystem_kwargs": {"region": "x"}}, ValueError, "filesystem_kwargs"),
        ({"env_name": ".."}, ValueError, "env_name"),
        ({"to_rows": "obs"}, TypeError, "to_rows"),
    ],
)
def test_a_bad_option_is_named_at_construction(tmp_path, options, kind, message):
    with pytest.raises(HeadraceError, match=message) as caught:
        Recorder(tmp_path, **options)
    assert isinstance(caught.value, kind)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([1, 2], "list"),
        ({"obs": [1, 2]}, "new_obs"),
        ({"infos": np.array([{}, {}])}, "infos"),
        ({"obs": [1], "new_obs": [2], "rewards": [0]}, "actions"),
    ],
)
def test_a_bad_batch_is_refused_and_harms_no_other(tmp_path, steps, read_all, assert_same, batch, message):
    source = steps()
    with Recorder(tmp_path, write_episodes=True) as recorder:
        recorder.write(source.fragment(3))
        with pytest.raises(HeadraceError, match=message):
            recorder.write(batch)
        recorder.write(source.fragment(3))
    assert_same(read_all(tmp_path), source.expected(), any_order=True)


def test_a_recorder_left_open_is_closed_at_exit_and_loads_no_ray(tmp_path, read_all):
    script = (
        "import headrace, sys; headrace.Recorder(sys.argv[1]).write({'t': [1, 2]}); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)
    assert read_all(tmp_path)["t"].tolist() == [1, 2]


def test_sigterm_finishes_the_file_and_still_ends_the_process(tmp_path, read_all):
    script = (
        "import headrace, signal, sys; headrace.Recorder(sys.argv[1]).write({'t': [1, 2]}); signal.raise_signal(15)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=60).returncode == -signal.SIGTERM
    assert read_all(tmp_path)["t"].tolist() == [1, 2]


def test_a_missing_extra_is_named(tmp_path):
    script = "import headrace, sys; sys.modules['pyarrow'] = None; headrace.Recorder(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=60)
    assert "MissingExtraError" in result.stderr
    assert "headrace[offline]" in result.stderr
