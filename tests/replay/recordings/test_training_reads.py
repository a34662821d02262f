"""Chosen columns, batches of one size, shuffles, whole episodes and lists of paths."""

import gc
import tracemalloc
from collections import deque
from contextlib import closing

import numpy as np
import psutil
import pyarrow as pa
import pytest

from headrace import Recorder, SampleBatch, read_recording
from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError, StorageError

LAYOUTS = {
    "steps": {"max_rows_per_file": 50},
    "episodes": {"write_episodes": True, "max_rows_per_file": 8},
    "json": {"write_method": "json", "max_rows_per_file": 50},
}


@pytest.fixture(scope="module", params=LAYOUTS)
def recording(request, tmp_path_factory, steps):
    """A folder with 180 steps in several files, and those steps."""
    folder, source = tmp_path_factory.mktemp("recording"), steps("nested")
    with Recorder(folder, **LAYOUTS[request.param]) as recorder:
        for _ in range(15):
            recorder.write(source.fragment(4))
    return folder, source.expected()


def numbered(folder, steps, rows_a_file, width=1):
    with Recorder(folder, max_rows_per_file=rows_a_file) as recorder:
        for start in range(0, steps, rows_a_file):
            n = np.arange(start, start + rows_a_file)
            recorder.write({"actions": n, "wide": np.zeros((rows_a_file, width), np.uint8), "rewards": n / 2})
    return folder


@pytest.mark.parametrize("batch_size", [None, 7, 1000])
@pytest.mark.parametrize("shuffle_buffer", [0, 1, 30, 10**12])
def test_every_step_comes_once_in_batches_of_the_size(recording, assert_same, batch_size, shuffle_buffer):
    folder, expected = recording
    batches = list(read_recording(folder, batch_size=batch_size, shuffle_buffer=shuffle_buffer, seed=0))
    assert_same(dict(SampleBatch.concat_samples(batches)), expected, any_order=True)
    if batch_size:
        assert [batch.count for batch in batches] == [batch_size] * (180 // batch_size) + [180 % batch_size]


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 20}, {"by_episode": True}], ids=str)
def test_only_the_chosen_columns_come_in_the_order_asked(recording, assert_same, options):
    folder, expected = recording
    found = SampleBatch.concat_samples(read_recording(folder, columns=("rewards", "obs"), **options))
    assert list(found) == ["rewards", "obs"]
    order, known = np.argsort(found["obs"]["id"]), np.argsort(expected["obs"]["id"])
    assert_same(nest.take(dict(found), order), {name: nest.take(expected[name], known) for name in found})


def test_a_column_that_is_not_there_is_named_with_those_that_are(recording):
    with pytest.raises(StorageError, match=r"\['action'\].*'actions'"):
        next(read_recording(recording[0], columns=["obs", "action"]))


@pytest.mark.parametrize("shuffle_buffer", [0, 25])
def test_each_batch_is_a_whole_episode_across_files(recording, assert_same, shuffle_buffer):
    folder, expected = recording
    episodes = list(read_recording(folder, by_episode=True, shuffle_buffer=shuffle_buffer, seed=0))
    assert sorted(episode["eps_id"][0] for episode in episodes) == np.unique(expected["eps_id"]).tolist()
    for episode in episodes:
        assert_same(dict(episode), nest.take(expected, expected["eps_id"] == episode["eps_id"][0]))


def test_the_agents_of_one_episode_come_apart(tmp_path):
    with Recorder(tmp_path, max_rows_per_file=3) as recorder:
        t = np.arange(8) // 2
        rows = {"eps_id": [5] * 8, "agent_id": ["a", "b"] * 4, "t": t, "rewards": [1.0, 10.0] * 4}
        recorder.write(rows | {"terminateds": t == 3})
    found = [episode["rewards"].tolist() for episode in read_recording(tmp_path, by_episode=True)]
    assert found == [[1.0] * 4, [10.0] * 4]


@pytest.mark.parametrize("options", [{"batch_size": 16}, {"by_episode": True}], ids=str)
def test_the_seed_decides_the_order(recording, options):
    def order(seed):
        batches = read_recording(recording[0], shuffle_buffer=40, seed=seed, **options)
        return np.concatenate([batch["obs"]["id"] for batch in batches]).tolist()

    assert order(1) == order(1) != order(2)
    assert order(None) != order(None)


def test_shuffled_large_rows_stay_with_their_steps(tmp_path):
    numbers = np.arange(200, dtype=np.uint8)
    with Recorder(tmp_path) as recorder:
        recorder.write({"actions": numbers, "image": numbers[:, None].repeat(10_000, axis=1)})
    found = SampleBatch.concat_samples(read_recording(tmp_path, batch_size=16, shuffle_buffer=50, seed=0))
    assert sorted(found["actions"]) == list(numbers) != list(found["actions"])
    assert (found["image"] == found["actions"][:, None]).all()


def test_a_buffer_smaller_than_a_file_mixes_several_files(tmp_path):
    batches = read_recording(numbered(tmp_path, 16_000, 2000), batch_size=100, shuffle_buffer=500, seed=0)
    numbers = [batch["actions"] for batch in batches]
    assert np.median([len(set(batch // 2000)) for batch in numbers]) >= 6
    assert np.mean(np.diff(np.concatenate(numbers)) == 1) < 0.02


@pytest.mark.parametrize("options", [{"batch_size": 32}, {}], ids=str)
def test_a_shuffled_pass_over_ten_times_the_data_takes_no_more_memory(tmp_path, options):
    def peak(files):
        folder = numbered(tmp_path / str(files), files * 200, 200, width=2000)
        tracemalloc.start()
        try:
            deque(read_recording(folder, shuffle_buffer=300, seed=0, **options), maxlen=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 1.25 * peak(10)


def test_row_groups_that_wait_for_their_turn_keep_no_decoder(tmp_path):
    folder, before = numbered(tmp_path, 80_000, 10_000), pa.total_allocated_bytes()
    with closing(read_recording(folder, batch_size=10, shuffle_buffer=5000, seed=0)) as batches:
        assert len(set(np.concatenate([next(batches)["actions"] for _ in range(20)]) // 10_000)) == 8
        assert pa.total_allocated_bytes() - before < 100_000


def test_each_open_row_group_of_images_holds_only_a_few_megabytes(tmp_path):
    frames = np.zeros((400, 4, 84, 84), np.uint8)
    with Recorder(tmp_path) as recorder:
        for group in range(8):
            recorder.write({"obs": frames, "new_obs": frames, "actions": np.full(400, group)})
    before = pa.total_allocated_bytes()
    with closing(read_recording(tmp_path, batch_size=32, shuffle_buffer=500, seed=0)) as batches:
        assert len(set(np.concatenate([next(batches)["actions"] for _ in range(10)]))) == 8
        assert pa.total_allocated_bytes() - before < 8 * 3_000_000


def test_a_file_that_was_read_leaves_nothing_for_the_garbage_collector(recording):
    """A pass makes so few objects that full collections are rare, and what waits for one would pile up."""
    deque(read_recording(recording[0], shuffle_buffer=30), maxlen=0)  # The first pass imports.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        deque(read_recording(recording[0], shuffle_buffer=30), maxlen=0)
        gc.collect()
        assert [x for x in gc.garbage if type(x).__module__.startswith(("pyarrow", "headrace"))] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_steps_of_different_shapes_never_share_a_batch(tmp_path):
    for width in (2, 3):
        numbered(tmp_path, 25, 25, width)
    batches = read_recording(tmp_path, batch_size=10, shuffle_buffer=8, seed=0)
    assert sorted(batch["wide"].shape for batch in batches) == [(5, 2), (5, 3), (10, 2), (10, 2), (10, 3), (10, 3)]


def test_a_list_of_paths_is_read_in_its_order_and_each_file_once(tmp_path, read_all):
    first, second = sorted(numbered(tmp_path, 4, 2).rglob("*.parquet"))
    assert read_all([second, str(first)])["actions"].tolist() == [2, 3, 0, 1]
    (tmp_path / "_elsewhere").mkdir()
    again = [second, tmp_path, tmp_path / "_elsewhere" / ".." / "env"]
    assert read_all(again)["actions"].tolist() == [2, 3, 0, 1]


def test_a_batch_may_be_written_to_without_changing_a_later_one(tmp_path):
    seen = []
    for batch in read_recording(numbered(tmp_path, 60, 20), batch_size=7, shuffle_buffer=10):
        seen += batch["actions"].tolist()
        batch["actions"][:] = -1
    assert sorted(seen) == list(range(60))


def test_closing_early_closes_the_files(tmp_path):
    def open_files():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    batches = read_recording(numbered(tmp_path, 400, 100), batch_size=4, shuffle_buffer=50)
    next(batches)
    assert open_files()
    batches.close()
    assert not open_files()


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"columns": "obs"}, OptionTypeError, "list of column names"),
        ({"columns": []}, OptionError, "empty"),
        ({"batch_size": 0}, OptionError, "batch_size"),
        ({"shuffle_buffer": -1}, OptionError, "shuffle_buffer"),
        ({"shuffle_buffer": True}, OptionTypeError, "shuffle_buffer"),
        ({"by_episode": True, "batch_size": 4}, OptionError, "by_episode"),
        ({"seed": 0.5}, OptionTypeError, "seed"),
        ({"path": []}, OptionError, "empty"),
        ({"path": 3}, OptionTypeError, "path"),
    ],
)
def test_a_bad_option_fails_at_the_call(tmp_path, options, kind, cause):
    with pytest.raises(kind, match=cause):
        read_recording(**{"path": tmp_path} | options)
