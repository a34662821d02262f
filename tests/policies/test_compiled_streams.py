"""Compiled acting on real workers. Each batch is held to the learner's eager module."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from pettingzoo.classic import tictactoe_v3
from torch import nn

import headrace
from headrace import HeadraceError, TorchPolicy
from headrace.connectors import NormalizeObservations, StackFrames

pytestmark = pytest.mark.slow

CARTPOLE = gym.make("CartPole-v1")
GAME = tictactoe_v3.env()
GAME_SPACES = GAME.observation_space("player_1"), GAME.action_space("player_1")


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head, self.start = nn.GRUCell(8, 4), nn.Linear(4, 3), nn.Parameter(torch.randn(4))

    def initial_state(self, rows):
        return self.start.expand(rows, -1)

    def forward(self, obs, state):
        state = self.core(obs.flatten(1), state)
        return *self.head(state).split(2, dim=1), state


class Player(nn.Module):
    def __init__(self, branching=False):
        super().__init__()
        self.layer, self.branching = nn.Linear(18, 9), branching

    def forward(self, obs):
        logits = self.layer(obs["observation"].flatten(1).float())
        return -logits if self.branching and logits.sum() > 0 else logits


def assert_no_torch(workers):
    actors = workers.remote_workers() + workers.inference_servers()
    loaded = ray.get([actor.__ray_call__.remote(lambda _: list(sys.modules)) for actor in actors], timeout=60)
    assert not any("torch" in modules for modules in loaded)
    assert "onnxruntime" in loaded[-1]


def shake(policy):
    rng = np.random.default_rng(0)
    policy.set_weights({name: w + rng.normal(size=w.shape) / 2 for name, w in policy.get_weights().items()})


def agrees(policy, batch):
    view = batch.time_major()
    close = np.isclose(policy.evaluate(view).logp.detach().numpy(), view["action_logp"], atol=1e-4)
    return close[view.get("valid", ...)].all()


def until(stream, condition):
    assert any(condition(stream.next_batch(timeout=60)) for _ in range(200))


@pytest.mark.parametrize(
    ("form", "inference"), [("instance", "local"), ("class", "local"), ("instance", "central"), ("class", "central")]
)
def test_workers_act_on_each_new_weight_without_torch(ray_cluster, tmp_path, form, inference):
    config = {"compile": True, "connectors": [NormalizeObservations(), StackFrames(2)]}
    options = {"policy": TorchPolicy, "policy_config": config | {"module_class": Memory}}
    if form == "instance":
        options = {"policy": TorchPolicy(CARTPOLE.observation_space, CARTPOLE.action_space, config, module=Memory())}
    with headrace.sample_stream(
        "CartPole-v1", num_workers=1, num_envs_per_worker=3, train_batch_size=150, inference=inference, **options
    ) as stream:
        policy = stream.workers.local_worker().policy
        assert type(policy) is TorchPolicy and agrees(policy, stream.next_batch(timeout=60))
        shake(policy)
        until(stream, partial(agrees, policy))
        assert policy.connectors.get_state()[0]["count"] > 0
        if (form, inference) == ("class", "central"):
            ray.get(stream.workers.inference_servers()[0].save.remote(tmp_path), timeout=60)
            (saved,) = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[Memory]).values()
            assert type(saved) is TorchPolicy and saved.connectors.get_state()[0]["count"] > 0
            np.testing.assert_equal(saved.get_weights(), policy.get_weights())
        assert_no_torch(stream.workers)


@pytest.mark.parametrize("inference", ["local", "central"])
def test_a_league_is_compiled_whether_trained_frozen_swapped_or_added(ray_cluster, inference):
    def player(**kwargs):
        return TorchPolicy(*GAME_SPACES, {"compile": True}, module=Player(**kwargs))

    main, rivals = player(), headrace.StrategySpec("rivals", ["instance", "class"])
    with headrace.sample_stream(
        tictactoe_v3.env,
        policy=TorchPolicy,
        policy_config={"module_class": Player, "compile": True},
        policies={"main": main, "instance": player(), "class": None},
        policies_to_train=["main"],
        policy_mapping_fn=lambda agent, *_, **__: "main" if agent == "player_1" else rivals,
        policy_map_capacity=1,
        num_workers=1,
        rollout_fragment_length=10,
        train_batch_size=40,
        inference=inference,
    ) as stream:
        workers = stream.workers
        with pytest.raises(HeadraceError, match="Player cannot be compiled"):
            workers.add_policy("added", player(branching=True), train=True)
        rivals.add("added")
        workers.add_policy("added", main)
        shake(main)
        local = workers.local_worker()
        assert local.policy_ids == ["main", "instance", "class", "added"]
        for policy_id in local.policy_ids:
            until(stream, lambda batch, id_=policy_id: id_ in batch and agrees(local.get_policy(id_), batch[id_]))
        assert_no_torch(workers)


def test_a_module_that_cannot_be_compiled_is_refused_as_the_stream_starts():
    config = {"module_class": Player, "module_kwargs": {"branching": True}, "compile": True}
    with pytest.raises(HeadraceError, match="Player cannot be compiled: it branches"):
        headrace.sample_stream(tictactoe_v3.env, policy=TorchPolicy, policy_config=config, num_workers=0)


def test_a_seeded_run_in_one_process_repeats_and_draws_as_the_eager_one(monkeypatch):
    def actions(compile):
        config = {"module_class": Memory, "connectors": [StackFrames(2)], "seed": 0, "compile": compile}
        policy = TorchPolicy(CARTPOLE.observation_space, CARTPOLE.action_space, config)
        with headrace.sample_stream("CartPole-v1", policy=policy, num_workers=0, seed=0, deterministic=True) as stream:
            return stream.next_batch()["actions"]

    expected = actions(compile=False)
    monkeypatch.setattr("headrace.policies.torch.network.Network.infer", None)
    np.testing.assert_array_equal(actions(compile=True), expected)
