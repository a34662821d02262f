"""Runs the multi-agent examples as a user does. A deterministic run keeps the machine's speed out of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import parse_policy_specs_from_checkpoint

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[2] / "scripts" / "examples"


def run(script, *flags):
    command = [sys.executable, SCRIPTS / script, "--num-workers=0", "--deterministic", "--json", *flags]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_a_league_learns_retires_opponents_and_goes_on_in_a_new_process(tmp_path):
    flags = ["--capacity=2", "--games=300", f"--checkpoint={tmp_path}"]
    untrained, stopped = run("league_tictactoe.py", "--generations=4", *flags)
    assert stopped["snapshots"] == 5
    assert stopped["won"] > max(untrained["won"] + 0.2, 0.65)
    assert "exploiter-4" in stopped["win_rates"] and stopped["win_rates"]["main-0"] > 0.6

    resumed, last = run(
        "league_tictactoe.py", "--generations=5", "--opponents=3", "--steps-per-generation=1000", *flags
    )
    assert resumed == stopped
    assert last["snapshots"] == 6 and last["agent_steps"] >= stopped["agent_steps"] + 500
    assert len(last["win_rates"]) == 3 and "main-5" in last["win_rates"] and "main-0" not in last["win_rates"]
    [saved] = tmp_path.iterdir()
    assert parse_policy_specs_from_checkpoint(saved)[1].keys() == {"main", "exploiter", *last["win_rates"]}


def test_mappo_beats_random_play_on_simple_spread():
    result = run("mappo_spread.py", "--max-steps=100000", "--target-return=-66")
    assert result["episode_return_mean"] >= -66 > -76 > result["random_return_mean"]
