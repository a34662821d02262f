"""Runs the league as a user does. A deterministic run keeps the machine's speed out of it."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "examples" / "league_tictactoe.py"


def test_the_win_rate_against_a_random_player_rises_with_more_snapshots_than_capacity():
    flags = ["--num-workers=0", "--deterministic", "--json", "--generations=4", "--capacity=2", "--games=300"]
    finished = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    before, after = json.loads(finished.stdout.splitlines()[-1])
    assert after["snapshots"] == 5
    assert after["won"] > max(before["won"] + 0.2, 0.65)
