"""Agents that respawn, and agents whose names are ever new, are read back life by life."""

import json
import random

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headrace import Recorder, SampleBatch, read_recording
from headrace.replay.recordings.demonstrations import as_unrolls
from headrace.replay.recordings.summary import describe_recording
from headrace.replay.recordings.writing import lives

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = [{"write_method": m, "write_episodes": e} for m in ("parquet", "json") for e in (False, True)]
every_format = pytest.mark.parametrize("options", FORMATS, ids=["parquet", "episodes", "json", "json-episodes"])


def life(number, agent, length, ends=True):
    """Only the rewards tell two lives apart: their observations are the same."""
    t = np.arange(length)
    return {
        "eps_id": np.full(length, 7),
        "agent_id": np.full(length, agent),
        "t": t,
        "obs": t,
        "new_obs": t + 1,
        "actions": t % 2,
        "rewards": 100.0 * number + t,
        "terminateds": ends & (t == length - 1),
        "truncateds": np.zeros(length, bool),
    }


LIVES = [life(0, "a", 9), life(1, "b", 3), life(2, "b", 5), life(3, "b", 5), life(4, "b", 1), life(5, "b", 4, False)]


def part(rows, start, stop=None):
    return {name: column[start:stop] for name, column in rows.items()}


def record(folder, parts, **options):
    with Recorder(folder, **options) as recorder:
        for rows in parts:
            recorder.write(rows)
            recorder.flush()
    return sorted(path for path in folder.rglob("*") if path.is_file())


def in_twos(all_lives):
    return [part(rows, start, start + 2) for rows in all_lives for start in range(0, len(rows["t"]), 2)]


def assert_reads_as(path, expected, **options):
    found = sorted(read_recording(path, by_episode=True, **options), key=lambda rows: rows["rewards"][0])
    assert [rows["rewards"].tolist() for rows in found] == [rows["rewards"].tolist() for rows in expected]
    assert [rows["agent_id"].tolist() for rows in found] == [rows["agent_id"].tolist() for rows in expected]
    assert all(rows.keys() == {*expected[0], "module_id"} for rows in found)


@every_format
def test_lives_stay_apart_in_whatever_order_their_files_are_read(tmp_path, options):
    files = record(tmp_path, in_twos(LIVES), **options)
    for seed in range(4):
        random.Random(seed).shuffle(files)
        assert_reads_as(files, LIVES)
    assert_reads_as(tmp_path, LIVES, shuffle_buffer=4, seed=0)
    assert next(read_recording(tmp_path)).keys() == {*LIVES[0], "module_id"}


def split_in_three(old, new):
    new.mkdir()
    frame = pd.read_parquet(old).sample(frac=1, random_state=0)
    for index in range(3):
        frame.iloc[index::3].to_parquet(new / f"{index}.parquet")


def as_json_lines(old, new):
    rows = pq.read_table(old).sort_by("t").to_pylist()
    new.write_text("\n".join(map(json.dumps, rows)))


TOOLS = {
    "sorted": lambda old, new: pq.write_table(pq.read_table(old).sort_by("t"), new),
    "shuffled and split": split_in_three,
    "partitioned": lambda old, new: pd.read_parquet(old).to_parquet(new, partition_cols=["agent_id", "t"]),
    "duckdb": lambda old, new: duckdb.from_parquet(f"{old}/**/*.parquet").order("t desc").to_parquet(str(new)),
    "json": as_json_lines,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_lives_stay_apart_after_another_tool_has_moved_their_rows(tmp_path, tool):
    record(tmp_path / "old", in_twos(LIVES))
    TOOLS[tool](tmp_path / "old", new := tmp_path / "new")
    assert_reads_as(new, LIVES)
    summary = describe_recording(new)
    assert (summary["episodes"], summary["return_max"], summary["return_min"]) == (5, 1510, 36)
    assert summary["columns"].keys() == {*LIVES[0], "module_id"}
    like = SampleBatch({name: LIVES[0][name] for name in ("rewards", "terminateds", "truncateds")}, unroll_length=1)
    shown = SampleBatch.concat_samples(as_unrolls(new, like))
    goes_on = ~(shown["terminateds"] | shown["truncateds"])[:-1]
    assert shown.count == 27 and (np.diff(shown["rewards"])[goes_on] == 1).all()


@every_format
def test_a_new_life_may_be_written_before_the_last_has_ended(tmp_path, options):
    first, second = life(0, "b", 4), life(1, "b", 5)
    second["obs"], second["new_obs"] = second["obs"] + 50, second["new_obs"] + 50
    files = record(tmp_path, [part(first, 0, 2), part(second, 0, 2), part(second, 2), part(first, 2)], **options)
    assert_reads_as(files[::-1], [first, second])


def test_a_life_that_the_recorder_had_to_forget_is_still_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(lives, "_MOST_OPEN_LIVES", 2)
    expected = [life(number, f"agent {number}", 4) for number in range(5)]
    record(tmp_path, [part(rows, start, start + 2) for start in (0, 2) for rows in expected])
    assert len(set(pq.read_table(tmp_path)["headrace_life"].to_pylist())) > 5
    assert_reads_as(tmp_path, expected)


@every_format
def test_names_may_grow_wider_from_batch_to_batch(tmp_path, options):
    expected = [life(number, "x" * 3**number, 4) for number in range(4)]
    with Recorder(tmp_path, max_rows_per_file=5, **options) as recorder:
        for rows in expected:
            recorder.write(part(rows, 0, 2))
        for rows in expected:
            recorder.write(part(rows | {"agent_id": rows["agent_id"].astype("U40")}, 2))
    assert_reads_as(tmp_path, expected)
    (batch,) = read_recording(tmp_path, batch_size=16, shuffle_buffer=3, seed=0)
    assert [len(name) for name in batch["agent_id"]] == [3 ** int(reward // 100) for reward in batch["rewards"]]
