"""Files say what they are: their run, and the policy's spaces and connectors."""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import Recorder, read_recording
from headrace.connectors import StackFrames
from headrace.inspection import describe
from headrace.replay.recordings.recorder import run_number

FIXTURES = Path(__file__).parents[2] / "fixtures"
NAMES = ["steps.parquet", "episodes.parquet", "steps.jsonl", "episodes.jsonl"]


def record(output, seed=0, **options):
    with headrace.sample_stream("CartPole-v1", num_workers=0, seed=seed, output=output, **options) as stream:
        stream.next_batch()
        return [episode.episode_return for episode in stream.pop_episodes()]


def returns_in(path):
    episodes = read_recording(path, by_episode=True)
    return sorted(float(episode["rewards"].sum()) for episode in episodes if episode["terminateds"][-1])


@pytest.mark.parametrize("options", [{}, {"output_run_id": "named"}], ids=["new names", "one name"])
def test_two_runs_in_one_folder_stay_apart(tmp_path, options):
    folder = tmp_path / "rollouts"
    played = sorted(record(folder, 0, **options) + record(folder, 1, **options))
    table = duckdb.from_parquet(str(folder / "**/*.parquet"))
    sums = table.aggregate("sum(rewards), bool_or(terminateds)", "run_id, eps_id").fetchall()
    assert sorted(total for total, ended in sums if ended) == played
    pd.read_parquet(folder).sort_values(["eps_id", "t"]).to_parquet(tmp_path / "joined.parquet")
    for path in (folder, tmp_path / "joined.parquet"):
        assert returns_in(path) == played
        assert describe(str(path))["runs"] == 2


@pytest.mark.parametrize("episodes", [False, True])
@pytest.mark.parametrize("method", ["parquet", "json"])
def test_run_id_comes_only_when_it_is_asked_for(tmp_path, steps, read_all, method, episodes):
    with Recorder(tmp_path, run_id="it's run 1", write_method=method, write_episodes=episodes) as recorder:
        recorder.write(steps().fragment(4))
    assert "run_id" not in read_all(tmp_path)
    assert read_all(tmp_path, columns=["run_id", "t"])["run_id"].tolist() == [run_number("it's run 1")] * 12


@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_column_of_the_users_keeps_the_name_run_id(tmp_path, read_all, method):
    with Recorder(tmp_path, write_method=method) as recorder:
        recorder.write({"rewards": [0.5, 1.5], "run_id": [7, 8]})
    assert read_all(tmp_path)["run_id"].tolist() == [7, 8]


def test_a_file_of_the_first_release_has_its_run_from_its_folder(tmp_path, read_all):
    for run in ("first", "second"):
        (folder := tmp_path / "env" / run / "worker-00000").mkdir(parents=True)
        shutil.copy(FIXTURES / "recording_v1/steps.parquet", folder)
    assert read_all(tmp_path, columns=["run_id", "t"])["run_id"].tolist() == ["first"] * 21 + ["second"] * 21
    assert returns_in(tmp_path) == sorted(2 * returns_in(FIXTURES / "recording_v1/steps.parquet"))


@pytest.mark.parametrize("name", NAMES)
def test_files_with_a_run_id_stay_readable(read_all, assert_same, name):
    path = FIXTURES / "recording_v1_run_id" / name
    assert_same(read_all(path), read_all(FIXTURES / "recording_v1" / name), any_order=name.startswith("episodes"))
    assert set(read_all(path, columns=["run_id"])["run_id"]) == {"fixture"}


def test_the_header_has_the_spaces_on_both_sides_of_the_connectors(tmp_path):
    record(tmp_path, policy=headrace.MLPPolicy, policy_config={"connectors": [StackFrames(3)]})
    header = json.loads(pq.read_metadata(next(tmp_path.rglob("*.parquet"))).metadata[b"headrace"])
    (described,) = describe(str(tmp_path))["policies"].values()
    assert header["connectors"] == [
        {"$connector": {"name": described["connectors"][0], "arguments": {"num_frames": 3}}}
    ]
    assert "(4,)" in described["env_observation_space"] and "(3, 4)" in described["observation_space"]
    assert described["action_space"] == "Discrete(2)" and "env_action_space" not in described
    assert np.shape(next(read_recording(tmp_path))["obs"])[1:] == (3, 4)
