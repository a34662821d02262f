"""`stream.evaluate()`."""

import os
import signal
import time
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from pettingzoo.classic import rps_v2

import headrace
from headrace import (
    ClosedError,
    HeadraceError,
    OptionError,
    ResourceError,
    SampleTimeoutError,
    WorkerError,
    sample_stream,
)
from headrace.connectors import NormalizeObservations
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.envs.filming import make_filmed
from headrace.workers.envs.making import resolve
from tests.support import eventually, run_script
from tests.workers.stepping.envs import taken
from tests.workers.test_episodes import Lives, clipped

pytestmark = pytest.mark.usefixtures("ray_cluster")
SMALL = {"num_workers": 1, "rollout_fragment_length": 10, "train_batch_size": 20}


class Gated(CountingEnv):
    """Tells its last action and its process. In evaluation it waits while the file `gate` exists, and writes to it."""

    def __init__(self, gate=None, lengths=(5, 1, 12)):
        super().__init__(lengths)
        self.gate = gate

    def step(self, action):
        while self.gate and not headrace.worker_context().worker_index and self.gate.exists():
            with self.gate.open("r+") as file:
                file.write(str(os.getpid()))
            time.sleep(0.05)
        return *super().step(action)[:4], {"action": action, "pid": os.getpid()}


class Moody(CountingPolicy):
    def compute_actions(self, obs, state, *, explore, **options):
        actions, *rest = super().compute_actions(obs, state)
        return actions + 100 * explore, *rest


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"inference": "central"}], ids=str)
def test_it_plays_elsewhere_on_the_weights_of_that_moment_while_the_stream_goes_on(tmp_path, options):
    (gate := tmp_path / "gate").touch()
    policy, output = Moody(), {"output": tmp_path / "steps", "num_envs_per_worker": 2}
    with sample_stream(partial(Gated, gate), policy, **SMALL | options, **output) as stream:
        policy.action = 7
        first = stream.evaluate(5)
        policy.action = 8
        second = stream.evaluate(1, explore=True)
        policy.action = 9
        for _ in range(20):
            stream.next_batch()
        assert not first.done()
        trained, counted = stream.pop_episodes(), stream.stats()["episodes"]
        gate.unlink()
        episodes = first.result(60)
        assert [(one.length, one.episode_return) for one in episodes] == [(5, 15), (5, 15), (1, 1), (1, 1), (12, 78)]
        assert [episode.info["action"] for episode in episodes + second.result(60)] == [7] * 5 + [108]
        assert episodes[0].info["pid"] not in {os.getpid(), *(episode.info["pid"] for episode in trained)}
        assert (stream.pop_episodes(), stream.stats()["episodes"]) == ([], counted)
    recorded = np.concatenate([batch["eps_id"] for batch in headrace.read_recording(tmp_path / "steps")])
    assert not {episode.eps_id for episode in episodes} & set(recorded.tolist())
    assert {episode.worker_index for episode in episodes} == {0}


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.slow
def test_it_takes_the_connectors_statistics_along_and_leaves_them_as_they_are(explore):
    class Echo(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return (1000 * np.abs(obs[:, 2])).astype(np.int64), state, {}

    config = {"connectors": [NormalizeObservations()]}
    with sample_stream(partial(Gated, lengths=9), Echo, policy_config=config, **SMALL) as stream:
        for _ in range(5):
            stream.next_batch()
        future = stream.evaluate(4, explore)
        expected = stream.workers.local_worker().sample(num_episodes=1, explore=False)["actions"][-1]
        assert [episode.info["action"] for episode in future.result(60)] == [expected] * 4
    assert 1000 < expected < 2000


@pytest.mark.slow
def test_it_counts_whole_games_and_plays_a_leagues_newest_members():
    with sample_stream(partial(clipped, Lives), num_envs_per_worker=2, **SMALL) as stream:
        assert sorted(episode.episode_return for episode in stream.evaluate(6).result(60)) == [1, 1, 15, 15, 78, 78]
    with sample_stream(rps_v2.env, policies={"rock": CountingPolicy()}, **SMALL) as stream:
        before = stream.evaluate(1)
        paper = CountingPolicy(config={"action": 1})
        stream.workers.add_policy("paper", paper, policy_mapping_fn={"player_0": "rock", "player_1": "paper"}.get)
        for future, expected in [(before, ("rock", 0)), (stream.evaluate(1), ("paper", 15))]:
            assert future.result(60)[0].agents["player_1"] == headrace.AgentResult(*expected, 15)


@pytest.mark.slow
def test_it_starts_again_if_its_process_dies(tmp_path, caplog):
    (gate := tmp_path / "gate").touch()
    with sample_stream(partial(Gated, gate), **SMALL) as stream:
        future = stream.evaluate(3)
        eventually(gate.read_text)
        os.kill(int(gate.read_text()), signal.SIGKILL)
        gate.unlink()
        assert [episode.length for episode in future.result(60)] == [5, 1, 12]
        assert stream.stats()["num_worker_restarts"] == 0
    assert "The evaluation's worker was lost" in caplog.text


class Tasks(CountingEnv):
    task = 0

    def reset(self, **options):
        self.playing = self.task
        return super().reset(**options)

    def step(self, action):
        return *super().step(action)[:4], {"task": self.playing}


@pytest.mark.slow
def test_it_plays_the_tasks_of_every_worker():
    with sample_stream(Tasks, num_envs_per_worker=2, **SMALL | {"num_workers": 2}) as stream:
        stream.workers.set_attr("task", [1, 2, 3, 3])
        episodes = stream.evaluate(8).result(120)
    assert sorted(episode.info["task"] for episode in episodes) == [1, 1, 2, 2, 3, 3, 3, 3]
    assert len({episode.eps_id for episode in episodes}) == 8


def test_an_envs_error_fails_the_future_alone():
    class Broken(CountingEnv):
        def step(self, action):
            assert headrace.worker_context().worker_index, "not in evaluation"
            return super().step(action)

    with sample_stream(Broken, **SMALL) as stream:
        with pytest.raises(WorkerError, match="not in evaluation"):
            stream.evaluate(1).result(60)
        assert stream.next_batch().count == 20
        with pytest.raises(HeadraceError, match="num_episodes"):
            stream.evaluate(0)


def test_an_endless_episode_can_be_timed_out_cancelled_or_closed_and_the_queue_has_a_bound():
    with sample_stream(partial(CountingEnv, 10**9), **SMALL) as stream:
        with pytest.raises(SampleTimeoutError, match="Only 0 of the evaluation's 1 episodes"):
            stream.evaluate(1, timeout=0.3).result(60)
        futures = [stream.evaluate(1) for _ in range(32)]
        with pytest.raises(ResourceError, match="32 evaluations are waiting"):
            stream.evaluate(1)
        assert all(future.cancel() for future in futures)
        assert not wait(futures, 60).not_done
        with pytest.raises(SampleTimeoutError):
            stream.evaluate(1, timeout=0.3).result(60)
        left = [stream.evaluate(1), stream.evaluate(1)]
    assert [type(future.exception(0)) for future in left] == [ClosedError] * 2
    with pytest.raises(ClosedError):
        stream.evaluate(1)


@pytest.mark.slow
def test_without_workers_it_starts_a_ray_of_its_own_and_a_seeded_run_repeats(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import ray
        import headrace

        for _ in range(2):
            with headrace.sample_stream("CartPole-v1", headrace.MLPPolicy, num_workers=0, seed=0) as stream:
                futures = [stream.evaluate(3, explore=True) for _ in range(2)]
                print(*([episode.length for episode in future.result(60)] for future in futures), sep="|")
            assert not ray.is_initialized()
        """,
    )
    first, second = printed.splitlines()[-2:]
    assert first == second
    assert len(set(first.split("|"))) == 2


class Level(CountingEnv):
    """Tells its level and the seed of its episode. A frame shows the episode's name and step."""

    def __init__(self, level="train", faults=None):
        super().__init__((4, 2))
        self.level = level
        self.faults = faults
        self.frame = np.zeros((1, 2), np.int64)

    def reset(self, *, seed=None, options=None):
        self.seeded_with = -1 if seed is None else seed
        self.obs, info = super().reset(seed=seed)
        return self.obs, info

    def step(self, action):
        self.obs, *rest, _ = super().step(action)
        if self.faults and self.obs[2] == 3 and taken(self.faults / "exit"):
            os._exit(7)
        return self.obs, *rest, {"level": self.level, "seed": self.seeded_with, "name": self.obs[0]}

    def render(self):
        self.frame[0] = self.obs[[0, 2]]
        return self.frame


def assert_frames_are_the_episodes(episodes):
    for episode in episodes:
        assert episode.frames.tolist() == [[[episode.info["name"], t]] for t in range(episode.length + 1)]


def test_another_env_is_played_without_the_settings_from_the_same_seeds_and_with_frames():
    with sample_stream(Level, num_envs_per_worker=2, **SMALL | {"num_workers": 0}) as stream:
        stream.workers.set_attr("level", "set")
        held_out = partial(Level, "held out")
        first, second = (stream.evaluate(5, env=held_out, seed=100).result(60) for _ in range(2))
        filmed = stream.evaluate(3, render=True).result(60)
        unseeded = [stream.evaluate(2, env=held_out).result(60) for _ in range(2)]
        three = stream.evaluate(4, env=lambda: gymnasium.vector.SyncVectorEnv([Level] * 3), seed=0).result(60)
        with pytest.raises(OptionError, match="must have the stream's spaces, but its observation_space is Box"):
            stream.evaluate(1, env="CartPole-v1").result(60)
        with pytest.raises(OptionError, match="but that is not implemented"):
            stream.evaluate(1, env=CountingEnv, render=True).result(60)
        with pytest.raises(OptionError, match="cannot film the vector env SyncVectorEnv"):
            stream.evaluate(1, env=lambda: gymnasium.vector.SyncVectorEnv([Level]), render=True).result(60)
        with pytest.raises(OptionError, match="not a known Gymnasium id"):
            stream.evaluate(1, env="Nothing-v0")
        with pytest.raises(OptionError, match="seed"):
            stream.evaluate(1, seed=-1)
        assert stream.evaluate(1).result(60)[0].frames is None
    assert [(one.info["level"], one.info["seed"]) for one in first] == [("held out", 100 + i) for i in range(5)]
    assert [one.info for one in second] == [one.info for one in first]
    assert [one.info["seed"] for one in three] == [0, 1, 2, 3]
    assert [one.info["level"] for one in filmed] == ["set"] * 3
    assert_frames_are_the_episodes(filmed)
    everything = [*first, *filmed, *unseeded[0], *unseeded[1]]
    assert len({one.info["name"] for one in everything}) == len({one.eps_id for one in everything}) == 12


@pytest.mark.slow
def test_an_env_that_is_lost_costs_no_episode_and_changes_no_seed_or_film(tmp_path):
    options = SMALL | {"num_workers": 0, "num_envs_per_worker": 2, "env_stepping": "processes"}
    with sample_stream(Level, **options) as stream:
        env = partial(Level, faults=tmp_path)
        (tmp_path / "exit").touch()
        plain = stream.evaluate(4, env=env).result(120)
        assert not (tmp_path / "exit").exists()
        (tmp_path / "exit").touch()
        seeded = stream.evaluate(3, env=env, seed=7, render=True).result(120)
    assert not (tmp_path / "exit").exists()
    assert sorted(one.length for one in plain) == [2, 2, 4, 4]
    assert [(one.info["seed"], one.length) for one in seeded] == [(7, 4), (8, 4), (9, 4)]
    assert_frames_are_the_episodes(seeded)


@pytest.mark.slow
def test_another_env_gets_the_streams_normalisation_or_is_refused():
    def normalised():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))

    class Counted(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"count": self.env.obs_rms.count}

    def bare():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), np.copy, spaces)

    spaces = normalised().observation_space
    with sample_stream(normalised, **SMALL | {"num_workers": 0}) as stream:
        stream.next_batch()
        (running,) = stream.workers.get_attr("obs_rms")
        assert stream.evaluate(1, env=lambda: Counted(normalised())).result(60)[0].info["count"] == running.count
        with pytest.raises(OptionError, match="NormalizeObservation"):
            stream.evaluate(1, env=bare).result(60)


@pytest.mark.slow
def test_a_film_spans_all_lives_of_a_game_and_all_turns_of_a_pettingzoo_env():
    class Drawn(gymnasium.Wrapper):
        def render(self):
            return np.zeros(1)

    with sample_stream(lambda: Drawn(clipped(Lives)), **SMALL | {"num_workers": 0}) as stream:
        episodes = stream.evaluate(3, render=True).result(60)
    assert [len(one.frames) for one in episodes] == [one.length + 1 for one in episodes]
    for make, frames in [(rps_v2.env, 5), (rps_v2.parallel_env, 3)]:
        with sample_stream(make, **SMALL | {"num_workers": 0}) as stream:
            env = partial(make, max_cycles=2, render_mode="rgb_array", screen_height=100)
            (episode,) = stream.evaluate(1, env=env, render=True).result(60)
        assert (episode.length, len(episode.frames), episode.frames.shape[-1]) == (4, frames, 3)


def short_pong(**options):
    spec = resolve("ALE/Pong-v5")
    return replace(spec, kwargs=spec.kwargs | {"max_num_frames_per_episode": 600} | options)


def test_an_atari_film_shows_the_game_that_the_policy_saw():
    with closing(make_filmed(short_pong(img_height=210, img_width=160))) as env:
        env.begin_film([None])  # Outside a worker, an env has no index.
        env.reset(seed=3)
        seen = np.stack([env.step(action)[0][-1] for action in np.random.default_rng(0).integers(6, size=140)])
        frames = env.take_film(None)
    assert frames.shape == (141, 210, 160, 3)
    is_paddle = (frames[1:] == (92, 186, 92)).all(axis=-1)
    # In grey, the court is 87 and the player's paddle 147. One step earlier the paddle was elsewhere.
    assert seen[is_paddle].min() > 140 > seen[:-1][is_paddle[1:]].min()


@pytest.mark.slow
def test_filming_an_atari_id_changes_no_game():
    with sample_stream(short_pong(), num_envs_per_worker=2, **SMALL | {"num_workers": 0}) as stream:
        plain = stream.evaluate(2, seed=5).result(120)
        filmed = stream.evaluate(2, seed=5, render=True).result(120)
        filmed += stream.evaluate(1, render=True).result(120)
    scores = [(one.episode_return, one.length) for one in plain + filmed]
    assert scores[:2] == scores[2:4]
    assert [one.frames.shape for one in filmed] == [(one.length + 1, 210, 160, 3) for one in filmed]
