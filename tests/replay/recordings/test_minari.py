"""The functions in the manual, against Minari itself."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import headrace
from headrace.core import nest

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

PAGE = Path(__file__).parents[3] / "docs/recording-training.md"
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (32, 32, 3), np.uint8)
STEP = ("t", "obs", "new_obs", "actions", "rewards", "terminateds")


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        luck = self.np_random.random()
        return self.observation_space.sample(), luck, luck < 0.15, 0.15 <= luck < 0.3, {}


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    exec(re.search(r"^```py\n(import minari.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1], names := {})
    return names


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (VECTOR, spaces.Discrete(3)),
        (IMAGE, VECTOR),
        (spaces.Dict(eye=IMAGE, arm=spaces.Tuple([VECTOR, spaces.Discrete(4)])), spaces.Tuple([VECTOR, VECTOR])),
    ],
    ids=["vector", "image", "nested"],
)
def test_a_recording_goes_to_minari_and_back(tmp_path, manual, read_all, assert_same, observations, actions):
    with (
        headrace.RolloutWorker(lambda: Noise(observations, actions), None, 3, 10, seed=0) as worker,
        headrace.Recorder(tmp_path / "ours") as recorder,
    ):
        recorder.write(worker.sample())
        recorder.write(worker.sample())
    manual["to_minari"](tmp_path / "ours", "noise-v0", Noise(observations, actions))
    dataset, ours = minari.load_dataset("noise-v0"), read_all(tmp_path / "ours", by_episode=True)
    assert (dataset.total_steps, dataset.total_episodes) == (len(ours["t"]), len(set(ours["eps_id"])))
    assert nest.take(dataset[0].observations, 0) in observations

    manual["from_minari"](dataset, tmp_path / "back")
    back = read_all(tmp_path / "back")
    assert_same({name: back[name] for name in STEP}, {name: ours[name] for name in STEP})
    is_last = np.append(np.diff(ours["eps_id"]) != 0, True)
    assert (back["truncateds"] == (is_last & ~ours["terminateds"])).all()
    assert back["truncateds"].sum() > ours["truncateds"].sum() > 0


def test_text_that_minari_collected_comes_and_goes_unchanged(tmp_path, manual, read_all):
    env = Noise(spaces.Dict(mission=spaces.Text(9, min_length=3), place=VECTOR), spaces.Discrete(3))
    collector = minari.DataCollector(env)
    for seed in range(3):
        collector.reset(seed=seed)
        while not any(collector.step(0)[2:4]):
            pass
    dataset = collector.create_dataset("theirs-v0")
    collector.close()
    missions = [episode.observations["mission"] for episode in dataset]
    manual["from_minari"](dataset, tmp_path / "ours")
    assert read_all(tmp_path / "ours")["obs"]["mission"].tolist() == [text for x in missions for text in x[:-1]]
    back = manual["to_minari"](tmp_path / "ours", "back-v0", env)
    assert [episode.observations["mission"] for episode in back] == missions
