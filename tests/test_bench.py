"""`headrace bench`."""

import json
import re
import subprocess
import sys
import textwrap
import time

import gymnasium as gym
import numpy as np
import pytest

from headrace import MLPPolicy, connectors
from headrace.cli import main


@pytest.mark.slow
def test_bench_prints_one_json_object_and_nothing_else(tmp_path):
    flags = "bench --fragments atari --game Pong --num-workers 1 --num-aggregation-workers 1 --seconds 0.3 --json"
    done = subprocess.run([sys.executable, "-m", "headrace", *flags.split()], cwd=tmp_path, capture_output=True)
    result = json.loads(done.stdout)
    assert result["steps_per_s"] > 0
    assert result["compression_ratio"] > 10
    assert result["mb_per_s"] == pytest.approx(result["sent_mb_per_s"] * result["compression_ratio"], rel=0.01)


def test_bench_reports_for_people(capfd):
    assert main(["bench", "--num-workers", "0", "--seconds", "0.2"]) == 0
    report = capfd.readouterr().out
    assert all(word in report for word in ("steps/s", "MB/s", "Compression", "Policy lag", "limit", "Bottleneck: "))


@pytest.mark.parametrize(("transport", "shown"), [("auto", "local channel"), ("ray", "Ray calls")])
def test_bench_shows_the_transport_in_use(ray_cluster, capfd, transport, shown):
    assert main(["bench", "--num-workers", "1", "--seconds", "0.2", "--transport", transport]) == 0
    assert re.search(f"Transport +{shown}", capfd.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seconds nan", "--seconds"),
        ("--env Nope-v0", "Nope-v0"),
        ("--train-batch-size 0", "train_batch_size"),
        ("--env no_such_module:make", "no_such_module"),
        ("--env json:no_such_name", "no_such_name"),
        ("--policy json", "must name a callable"),
        ("--policy lstm", "module:callable"),
        ("--fragments vector --batch-mode episodes", "--batch-mode needs a live --env"),
        ("--env-stepping threads --deterministic --seed 0", "deterministic"),
    ],
)
def test_bench_names_a_bad_flag_without_a_traceback(capfd, flags, cause):
    assert main(["bench", *flags.split()]) == 2
    output = capfd.readouterr()
    assert cause in output.err
    assert not output.out


class Waiting(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(0.1)
        return np.zeros(1, np.float32), 1.0, False, False, {}


def stacking_policy(observation_space, action_space, config):
    return MLPPolicy(observation_space, action_space, {"connectors": [connectors.StackFrames(2)]})


def three_cartpoles():
    return gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")


def tictactoe():
    from pettingzoo.classic import tictactoe_v3

    return tictactoe_v3.raw_env()


def bench(capfd, flags):
    assert main(["bench", "--num-workers", "0", "--seconds", "0.1", "--json", *flags.split()]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (f"--env {__name__}:three_cartpoles", "in a bare loop"),
        ("--env gymnasium:CartPole-v1 --batch-mode episodes --group-size 2", "in a bare loop"),
        ("--env-stepping threads --num-envs-per-worker 2", "with each env at its own pace"),
        (f"--env {__name__}:tictactoe --policy random --num-envs-per-worker 2", "from workers that send nothing"),
    ],
)
def test_bench_takes_each_kind_of_env(capfd, flags, method):
    result = bench(capfd, f"{flags} --train-batch-size 50")
    assert result["limit_method"] == method
    assert result["share_of_limit"] == pytest.approx(result["steps_per_s"] / result["limit_steps_per_s"])
    assert result["profile"]["workers"]["1"]["policy"] > 0


def test_bench_runs_a_policy_behind_its_connectors_and_writes_a_trace(capfd, tmp_path):
    assert bench(capfd, f"--policy {__name__}:stacking_policy --trace {tmp_path}/trace.json")["limit_steps_per_s"] > 0
    assert "policy" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_bench_blames_a_slow_learner(capfd):
    result = bench(capfd, "--learner-ms 300 --no-limit --rollout-fragment-length 2 --train-batch-size 2")
    assert (result["bottleneck"], result["profile"]["bottleneck"]) == ("learner", "learner")
    assert "share_of_limit" not in result


@pytest.mark.slow
def test_the_limit_of_envs_that_wait_is_what_they_give_side_by_side(capfd):
    flags = f"--env {__name__}:Waiting --num-envs-per-worker 8 --rollout-fragment-length 2 --train-batch-size 16"
    result = bench(capfd, flags)
    assert result["limit_method"] == "with each env at its own pace"
    assert result["share_of_limit"] < 1
    assert result["bottleneck"] == "workers"
    assert "env_stepping" in result["advice"]


@pytest.mark.slow
def test_bench_finds_an_env_and_a_network_in_the_present_folder(tmp_path):
    module = """
        import gymnasium, torch

        def make_env():
            return gymnasium.make("CartPole-v1")

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.logits, self.value = torch.nn.Linear(4, 2), torch.nn.Linear(4, 1)

            def forward(self, obs):
                return self.logits(obs), self.value(obs)
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(module))
    flags = "bench --env mine:make_env --policy mine:Net --num-workers 1 --seconds 0.2 --json"
    # With -P the folder is not on the path, as with the installed command.
    done = subprocess.run([sys.executable, "-P", "-m", "headrace", *flags.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["profile"]["workers"]["1"]["policy"] > 0
