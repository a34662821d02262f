"""Runs the scripts as a user does. Deterministic runs and budgets in steps keep the machine's speed out of it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from headrace import parse_policy_specs_from_checkpoint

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


@pytest.mark.slow
def test_recall_is_solved_with_memory_and_not_without():
    solved = learn(SCRIPTS / "impala_recurrent.py", "--max-steps", 300_000)
    assert solved["episode_return_mean"] >= 0.95
    failed = learn(SCRIPTS / "impala_recurrent.py", "--feed-forward", "--max-steps", solved["env_steps"])
    assert failed["episode_return_mean"] < 0.5


@pytest.mark.slow
def test_the_grpo_transformer_learns_to_reverse_digits():
    assert learn(SCRIPTS / "grpo_transformer.py", "--max-steps", 300_000)["episode_return_mean"] >= 0.98


@pytest.mark.slow
def test_the_pendulum_learner_stops_at_its_budget_and_plots(tmp_path):
    result = learn(SCRIPTS / "impala_pendulum.py", "--max-steps", 6400, "--plot", tmp_path / "new" / "curve.svg")
    assert result["env_steps"] == 6400 and result["episode_return_mean"] < -300
    assert "<svg" in (tmp_path / "new" / "curve.svg").read_text()


@pytest.mark.slow
def test_the_atari_learner_stops_on_time_with_valid_json_before_any_episode_ends():
    result = learn(SCRIPTS / "impala_atari.py", "--game", "pong", "--seconds", 0)
    assert (result["env_steps"], result["episode_return_mean"]) == (640, None)


@pytest.mark.slow
def test_the_small_atari_recipe_trains_in_batches_of_128():
    assert learn(SCRIPTS / "impala_atari.py", "--env", "pong", "--small", "--max-steps", 200)["env_steps"] == 256


@pytest.mark.slow
def test_the_jax_learner_solves_cartpole_and_compiles_its_update_once(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    flags = "--num-workers", 0, "--deterministic", "--max-steps", 600_000, "--csv", tmp_path / "curve.csv"
    finished = run(SCRIPTS / "impala_jax.py", *flags)
    assert finished.stderr.count("Compiling jit(update)") == 1, finished.stderr
    assert np.genfromtxt(tmp_path / "curve.csv", delimiter=",", names=True)["score"][-1] >= 475


@pytest.mark.slow
def test_ppo_learns_is_stopped_by_ctrl_c_and_goes_on_from_there_to_an_evaluation(tmp_path):
    script, flags = SCRIPTS / "ppo_mujoco.py", ["--env", "InvertedPendulum-v5", "--checkpoint", tmp_path, "--json"]
    command = [sys.executable, script, *flags, "--num-workers", "0", "--deterministic"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            process.stdout.readline()
            os.killpg(process.pid, signal.SIGINT)
            stopped = json.loads(process.communicate(timeout=60)[0].splitlines()[-1])
        finally:
            process.kill()
    assert process.returncode == 0 and stopped["episode_return_mean"] < 50
    assert [path.name for path in tmp_path.iterdir()] == [f"step-{stopped['env_steps']:012}"]

    finished = run(script, *flags, "--num-workers", 1, "--deterministic", "--target-return", 60, "--max-steps", 100_000)
    assert finished.returncode == 0, finished.stderr
    lines = finished.stdout.splitlines()
    assert f" {stopped['env_steps'] + 1024:,} steps" in next(line for line in lines if "policy lag" in line)
    result = json.loads(lines[-1])
    assert result["episode_return_mean"] >= 60 and result["evaluation_return_mean"] >= 60
    # Adam and the normaliser have counted the steps of both runs.
    [saved] = tmp_path.iterdir()
    assert load_file(saved / "adam.safetensors")["0/step"] == result["env_steps"] // 1024 * 20
    assert parse_policy_specs_from_checkpoint(saved)[2]["main"]["connectors"][1]["count"] >= result["env_steps"]


@pytest.mark.parametrize(
    ("script", "flags", "returns"),
    [
        ("impala_cartpole.py", ["--max-steps", 2000], range(8, 501)),
        ("impala_recurrent.py", ["--max-steps", 2000], [0, 1]),
        ("league_tictactoe.py", ["--generations", 1, "--steps-per-generation", 1000, "--games", 20], [-1, 0, 1]),
    ],
)
@pytest.mark.slow
def test_tensorboard_reads_each_episodes_return_and_the_statistics(tmp_path, script, flags, returns):
    finished = run(SCRIPTS / script, "--num-workers", 0, "--logdir", tmp_path, *flags)
    assert finished.returncode == 0, finished.stderr
    events = EventAccumulator(str(tmp_path)).Reload()
    written = [event.value for event in events.Scalars("episode/return")]
    assert len(written) == events.Scalars("stream/episodes")[-1].value > 20
    assert set(written) <= set(returns)


@pytest.mark.slow
def test_the_ablation_prints_a_row_for_each_condition():
    finished = run(SCRIPTS / "vtrace_ablation.py", "--seeds", 1, "--max-steps", 3000)
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in finished.stdout.splitlines()[2:]]
    expected = [[data, correction] for data in ("fresh", "stale, half replayed") for correction in ("V-trace", "none")]
    assert rows == expected, finished.stderr
