"""Runs the scripts as a user does. Deterministic runs and budgets in steps keep the machine's speed out of it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPTS = Path(__file__).parents[2] / "scripts" / "examples"


def run(script, *flags):
    return subprocess.run([sys.executable, script, *map(str, flags)], capture_output=True, text=True)


def learn(script, *flags):
    finished = run(script, "--num-workers", 0, "--deterministic", "--json", *flags)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout.splitlines()[-1])
    assert list(result) == ["episode_return_mean", "env_steps", "seconds"]
    return result


def test_a_lone_copy_of_the_cartpole_learner_reaches_450(tmp_path):
    script = shutil.copy(SCRIPTS / "impala_cartpole.py", tmp_path)
    result = learn(script, "--max-steps", 600_000, "--plot", tmp_path / "curve.png")
    assert result["episode_return_mean"] >= 450
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_recall_is_solved_with_memory_and_not_without():
    solved = learn(SCRIPTS / "impala_recurrent.py", "--max-steps", 300_000)
    assert solved["episode_return_mean"] >= 0.95
    failed = learn(SCRIPTS / "impala_recurrent.py", "--feed-forward", "--max-steps", solved["env_steps"])
    assert failed["episode_return_mean"] < 0.5


def test_the_pendulum_learner_stops_at_its_budget_and_plots(tmp_path):
    result = learn(SCRIPTS / "impala_pendulum.py", "--max-steps", 6400, "--plot", tmp_path / "new" / "curve.svg")
    assert result["env_steps"] == 6400 and result["episode_return_mean"] < -300
    assert "<svg" in (tmp_path / "new" / "curve.svg").read_text()


def test_the_atari_learner_stops_on_time_with_valid_json_before_any_episode_ends():
    result = learn(SCRIPTS / "impala_atari.py", "--game", "pong", "--seconds", 0)
    assert (result["env_steps"], result["episode_return_mean"]) == (640, None)


@pytest.mark.parametrize(
    ("script", "flags", "returns"),
    [
        ("impala_cartpole.py", ["--max-steps", 2000], range(8, 501)),
        ("impala_recurrent.py", ["--max-steps", 2000], [0, 1]),
        ("league_tictactoe.py", ["--generations", 1, "--steps-per-generation", 1000, "--games", 20], [-1, 0, 1]),
    ],
)
def test_tensorboard_reads_each_episodes_return_and_the_statistics(tmp_path, script, flags, returns):
    finished = run(SCRIPTS / script, "--num-workers", 0, "--logdir", tmp_path, *flags)
    assert finished.returncode == 0, finished.stderr
    events = EventAccumulator(str(tmp_path)).Reload()
    written = [event.value for event in events.Scalars("episode/return")]
    assert len(written) == events.Scalars("stream/episodes")[-1].value > 20
    assert set(written) <= set(returns)


def test_the_ablation_prints_a_row_for_each_condition():
    finished = run(SCRIPTS / "vtrace_ablation.py", "--seeds", 1, "--max-steps", 3000)
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in finished.stdout.splitlines()[2:]]
    expected = [[data, correction] for data in ("fresh", "stale, half replayed") for correction in ("V-trace", "none")]
    assert rows == expected, finished.stderr
