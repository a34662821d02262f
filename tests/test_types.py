"""What strict mypy says of a user's file."""

import subprocess
import sys

import pytest

from tests.test_docs import ROOT, examples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # mypy reads all of torch.

pytest.importorskip("mypy")

RIGHT = """
from typing import assert_type

import gymnasium as gym
import ray
from pettingzoo import ParallelEnv  # type: ignore[import-untyped]

import headrace
from headrace import MultiAgentBatch, SampleBatch
from headrace.testing import CountingEnv, CountingPolicy

class game(ParallelEnv): ...  # type: ignore[misc]

def train(stream: headrace.SampleStream) -> SampleBatch:
    return stream.next_batch()

class Mine:
    def local_worker(self) -> CountingPolicy: return CountingPolicy()
    def remote_workers(self) -> list[object]: return []

stream = headrace.sample_stream("CartPole-v1", headrace.MLPPolicy, num_workers=1, output_write_episodes=True)
train(stream)
ray.kill(stream.workers.remote_workers()[0])
assert_type(next(stream), SampleBatch)
assert_type(stream.workers.local_worker().sample(num_episodes=1), SampleBatch)
assert_type(headrace.sample_stream(lambda: gym.make("CartPole-v1")).next_batch(), SampleBatch)
assert_type(headrace.sample_stream(game, policies=["a"], policy_mapping_fn=lambda _: "a").next_batch(), MultiAgentBatch)
assert_type(headrace.RolloutWorker(CountingEnv, CountingPolicy, 2).sample(), SampleBatch)
assert_type(headrace.RolloutWorker(game).sample(), MultiAgentBatch)
assert_type(headrace.SimpleAggregator(headrace.WorkerSet(CountingEnv), 2, 0.5).next_batch(), SampleBatch)
assert_type(headrace.SimpleAggregator(headrace.WorkerSet(game)).next_batch(), MultiAgentBatch)
assert_type(headrace.TreeAggregator(headrace.WorkerSet(game), 2, seed=0).next_batch(), MultiAgentBatch)
assert_type(headrace.SimpleAggregator(Mine()).next_batch(), SampleBatch)
aggregator: headrace.Aggregator = stream
errors = headrace.OptionError, headrace.OptionTypeError, headrace.ClosedError
"""
MISTAKES = [
    'headrace.sample_stream("CartPole-v1", policy=3)',
    'headrace.sample_stream("CartPole-v1", num_wrokers=2)',
    'headrace.sample_stream("CartPole-v1", num_workers="two")',
    'headrace.sample_stream("CartPole-v1", inference="centrl")',
    'headrace.sample_stream(gym.make("CartPole-v1"))',
    "stream.next_batch().time_majro()",
    'stream.next_batch(timeout="soon")',
    "stream.workers.resize(2.5)",
    "stream.workers.local_worker().sample(episodes=3)",
    'headrace.WorkerSet("CartPole-v1", train_batch_size=500)',
    "headrace.SimpleAggregator(stream.workers, max_policy_lags=1)",
    'headrace.SimpleAggregator("CartPole-v1")',
    "headrace.TreeAggregator(stream.workers, 2, replay_proportion=None)",
    'headrace.RolloutWorker("CartPole-v1", num_envs_per_worker=4)',
    'headrace.Recorder("folder", write_epsiodes=True)',
    "train(headrace.sample_stream(game))",
    "headrace.sample_streem",
]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """The lines with an error, by file."""
    folder = tmp_path_factory.mktemp("user")
    files = {"readme.py": examples(ROOT / "README.md")[0], "right.py": RIGHT, "wrong.py": RIGHT + "\n".join(MISTAKES)}
    for name, text in files.items():
        (folder / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", *files], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout + done.stderr
    found = [line.split(":", 2) for line in done.stdout.splitlines() if ": error:" in line]
    return {
        name: {text.splitlines()[int(number) - 1]: message for file, number, message in found if file == name}
        for name, text in files.items()
    }


@pytest.mark.parametrize("name", ["readme.py", "right.py"])
def test_right_code_passes_without_a_cast(errors, name):
    assert errors[name] == {}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_typical_mistake_is_rejected(errors, mistake):
    assert mistake in errors["wrong.py"]
