import json
import re

import numpy as np
import pytest

from tests.learn.test_learners import SCRIPTS, run

DQN = SCRIPTS / "dqn_apex.py"


@pytest.mark.slow
def test_dqn_learns_cartpole_and_stops_at_its_target(tmp_path):
    flags = ["--env", "CartPole-v1", "--target-return", 80, "--max-steps", 40_000, "--csv", tmp_path / "curve.csv"]
    finished = run(DQN, "--num-workers", 0, "--deterministic", "--json", *flags)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout.splitlines()[-1])
    assert result["evaluation_return"] >= 80 and result["env_steps"] < 40_000  # Random play scores about 22.
    assert "in 100 episodes" in finished.stdout
    printed = re.findall(r"(\d+) steps +greedy +(\S+)", finished.stdout.replace(",", ""))
    written = np.loadtxt(tmp_path / "curve.csv", delimiter=",", skiprows=1, usecols=(0, 2), ndmin=2)
    np.testing.assert_allclose(written, np.array(printed, float), atol=0.006)


def test_dqn_refuses_an_env_with_continuous_actions():
    finished = run(DQN, "--env", "Pendulum-v1")
    assert finished.returncode == 1 and "Pendulum-v1 needs vector observations and discrete actions" in finished.stderr
