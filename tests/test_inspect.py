"""`headrace inspect`, for all that is no recording or checkpoint."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import headrace
from headrace.cli import main

FIXTURES = Path(__file__).parent / "fixtures"


def inspect(path, capsys):
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [name for name in summary if name not in text] == []
    return summary


def test_a_saved_stream_is_explained(tmp_path, capsys):
    options = {"rollout_fragment_length": 10, "train_batch_size": 20, "replay_buffer_num_slots": 5}
    with headrace.sample_stream("CartPole-v1", num_workers=0, replay_proportion=1, seed=0, **options) as stream:
        for _ in range(12):
            stream.next_batch()
        stream.save(tmp_path / "state")
        stats = stream.stats()
    summary = inspect(tmp_path / "state", capsys)
    assert summary["kind"] == "saved stream"
    for name in ("num_batches", "num_steps_delivered", "num_steps_replayed", "episodes", "episode_return_mean"):
        assert summary[name] == stats[name] > 0
    assert (summary["replay_steps"], summary["unroll_length"]) == (50, 10)
    assert summary["columns"]["obs"] == {"dtype": "float32", "shape": [4]}


@pytest.mark.parametrize("steps", [0, 30])
def test_a_saved_replay_buffer_is_explained(tmp_path, capsys, steps):
    buffer = headrace.ReplayBuffer(100, n_step=3)
    if steps:
        with headrace.RolloutWorker("CartPole-v1", rollout_fragment_length=steps, seed=0) as worker:
            buffer.add(worker.sample(), keep=True)
    buffer.save(tmp_path / "buffer.zip")
    summary = inspect(tmp_path / "buffer.zip", capsys)
    assert [summary[name] for name in ("kind", "steps", "capacity", "n_step")] == ["replay buffer", steps, 100, 3]
    if steps:
        assert summary["kept_steps"] == steps
        assert summary["columns"]["obs"] == {"dtype": "float32", "shape": [4]}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("aggregator_state_v1.zip", "saved stream"),
        ("replay_buffer_v1.zip", "replay buffer"),
        ("replay_buffer_v1_sequences.zip", "replay buffer"),
    ],
)
def test_older_files_are_explained_unless_they_are_damaged(tmp_path, capsys, name, kind):
    assert inspect(FIXTURES / name, capsys)["kind"] == kind
    data = (FIXTURES / name).read_bytes()
    with zipfile.ZipFile(FIXTURES / name) as whole, zipfile.ZipFile(tmp_path / "bare.zip", "w") as bare:
        bare.writestr("manifest.json", whole.read("manifest.json"))
    (tmp_path / "half.zip").write_bytes(data[: len(data) // 2])
    for damaged in ("bare.zip", "half.zip"):
        assert main(["inspect", str(tmp_path / damaged)]) == 1
        assert damaged in capsys.readouterr().err


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "headrace", "inspect", FIXTURES / "recording_v1/steps.jsonl"]
    with open(writing, "wb") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")
