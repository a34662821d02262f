"""EnvPool's asynchronous mode."""

import gymnasium
import numpy as np
import pytest

from headrace import OptionError, RolloutWorker, WorkerSet, env_spaces, sample_stream
from tests.support import read_until


def pool(name="CartPole-v1", num_envs=6, batch_size=4, **options):
    import envpool

    return envpool.make_gymnasium(name, num_envs=num_envs, batch_size=batch_size, num_threads=2, **options)


def assert_follows_cartpoles_physics(batch):
    obs, after, t = batch["obs"], batch.next_obs(), batch["t"]
    assert np.allclose(after[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-5)
    assert ((after[:, 1] > obs[:, 1]) == batch["actions"]).all() and (batch["rewards"] == 1).all()
    assert (batch["terminateds"] == (np.abs(after[:, 2]) > np.radians(12))).all()
    assert (np.abs(obs[t == 0]) <= 0.05).all() and (batch["info"]["elapsed_step"] == t + 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_policy_lag": 0, "train_batch_size": 50},
        {"batch_mode": "episodes", "max_policy_lag": 0, "train_batch_size": 10},
    ],
    ids=str,
)
def test_envpools_rows_are_right_however_few_envs_may_act(options):
    keys = ["elapsed_step", "env_id"]
    with sample_stream(pool, num_workers=0, seed=0, broadcast_interval=1, info_keys=keys, **options) as stream:
        batches = [batch for _, batch in zip(range(20), stream, strict=False)]
        episodes = stream.pop_episodes()
    for batch in batches:
        assert_follows_cartpoles_physics(batch)
    assert {env for batch in batches for env in batch["info"]["env_id"]} <= set(range(6))
    assert episodes and all(one.episode_return == one.length for one in episodes)


def test_envpools_envs_can_be_reset_in_mid_step_and_follow_the_workers_seed():
    def starts(seed):
        with RolloutWorker(pool, None, None, 5, seed, info_keys=["elapsed_step"]) as worker:
            batches = [worker.sample(num_episodes=6) for _ in range(2)]
            batches += [worker.sample(force_reset=True) for _ in range(3)]
        for batch in batches:
            assert_follows_cartpoles_physics(batch)
        return [set(batch["obs"][batch["t"] == 0, 0].tolist()) for batch in batches[:2]]

    first, second = starts(0)
    assert len(first | second) == 12
    assert starts(0)[0] & first and not starts(1)[0] & first


@pytest.mark.slow
@pytest.mark.parametrize("episodic_life", [False, True])
def test_envpools_atari_is_scored_unclipped_and_over_all_lives(episodic_life):
    def env():
        return pool("SpaceInvaders-v5", 3, 2, episodic_life=episodic_life, reward_clip=True)

    with sample_stream(env, num_workers=0, seed=0, info_keys=["reward", "terminated", "env_id"]) as stream:
        batches = read_until(stream, lambda batches: stream.stats()["episodes"] >= 2)
        episodes = stream.pop_episodes()
    info = {key: np.concatenate([batch["info"][key] for batch in batches]) for key in batches[0]["info"]}
    games = []
    for env_id in range(3):
        own = info["env_id"] == env_id
        ends = np.flatnonzero(info["terminated"][own]) + 1
        games += [(len(points), points.sum()) for points in np.split(info["reward"][own], ends)[:-1]]
    assert sorted((one.length, one.episode_return) for one in episodes) == sorted(games)
    assert max(batch["rewards"].max() for batch in batches) == 1 < info["reward"].max()


@pytest.mark.parametrize("call", ["send", "recv"])
@pytest.mark.parametrize("options", [{}, {"batch_mode": "episodes"}], ids=str)
def test_the_error_of_an_asynchronous_pool_names_the_envs_of_that_call(call, options, monkeypatch):
    kind = type(pool())
    send, recv = kind.send, kind.recv
    lines, places, episodes = {}, {}, [0] * 6

    def fail_if_due(name, envs):
        is_late = sum(episodes) > 20 and places.keys() >= set(range(6))
        if name == call and is_late and any("in step" in lines[env] for env in envs):
            raise RuntimeError("".join(f"\n  env {env}, {lines[env]}" for env in envs))

    def watched_send(self, actions, envs):
        origin = f"after reset(seed={self.config['seed']})"
        own = [(env, action) for env, action in zip(envs.tolist(), actions, strict=True) if env < 6]
        for env, action in own:
            t, has_ended = places[env]
            episodes[env] += has_ended
            lines[env] = f"in step {t} of episode {episodes[env]} {origin}, with the action {action}"
            if has_ended:
                lines[env] = f"in the reset for episode {episodes[env]} {origin}"
        fail_if_due("send", [env for env, _ in own])
        send(self, actions, envs)

    def watched_recv(self):
        fail_if_due("recv", sorted(lines))
        _, _, terminateds, truncateds, info = result = recv(self)
        for env, t, has_ended in zip(info["env_id"], info["elapsed_step"], terminateds | truncateds, strict=True):
            places[env] = t, has_ended
            lines.pop(env, None)
        return result

    monkeypatch.setattr(kind, "send", watched_send)
    monkeypatch.setattr(kind, "recv", watched_recv)
    with RolloutWorker(pool, seed=0, **options) as worker, pytest.raises(RuntimeError) as raised:
        list(iter(worker.sample, None))
    assert raised.value.__notes__ == [f"It happened in the vector env of worker 0, in a {call}, for{raised.value}."]


def test_what_an_asynchronous_envpool_cannot_do_is_refused():
    with pytest.raises(OptionError, match="deterministic=True"):
        sample_stream(pool, num_workers=0, seed=0, deterministic=True)
    observation_space, action_space = env_spaces(pool)
    with pytest.raises(OptionError, match="leave out observation_space"):
        WorkerSet(pool, None, 0, 6, observation_space=observation_space, action_space=action_space)
    with pytest.raises(OptionError, match="group_size"):
        RolloutWorker(pool, batch_mode="episodes", group_size=2)
    with pytest.raises(OptionError, match=r"ClipReward.*batch_size"):
        RolloutWorker(lambda: gymnasium.wrappers.vector.ClipReward(pool(), 0, 1))
