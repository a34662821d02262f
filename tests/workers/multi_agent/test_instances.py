"""Wherever an instance is played, it is that instance, and not what its spec would build."""

import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
import ray
import torch
from gymnasium.spaces import Discrete

import headrace
from headrace import MLPPolicy, OptionError, StrategySpec, TorchPolicy
from headrace.policies import worker_specs
from headrace.testing import CountingEnv
from tests.support import read_until
from tests.workers.multi_agent.support import SMALL, Comers, actions_by_policy, duel, mlp
from tests.workers.multi_agent.test_league_life import WAYS, league, settles_on


class Habit:
    """Its move is neither in its config nor in its weights."""

    def __init__(self, observation_space, action_space, config):
        self.move = 0.0
        self.lock = threading.Lock() if config.get("locks") else None

    def compute_actions(self, obs, state, **options):
        return np.full(len(obs), int(self.move)), (), {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


def habit(move, **config):
    policy = headrace.create_policy_for_framework("habit", Habit, config, Discrete(4), Discrete(3))
    policy.move = float(move)
    return policy


def check_instances_snapshots_and_freezing(**options):
    main, pool = habit(2), StrategySpec("pool", ["rock", "paper"])
    policies = {"main": main, "rock": habit(0), "paper": habit(1)}
    with league(pool, policies=policies, policy_map_capacity=1, **options) as stream:
        main.move = 1.0
        pool.add("snapshot")
        stream.workers.add_policy("snapshot", main)
        others = {"rock": {0}, "paper": {1}, "snapshot": {1}}
        settles_on(stream, {"main": {2}} | others, batches=20)
        main.move = 0.0
        stream.workers.set_policies_to_train([])
        settles_on(stream, {"main": {0}} | others, batches=20)
        if options:
            ray.kill(stream.workers.remote_workers()[0])
            read_until(stream, lambda got: stream.stats()["num_worker_restarts"])
            settles_on(stream, {"main": {0}} | others, batches=20)


def test_instances_and_snapshots_play_as_they_were_given_also_after_a_spill():
    check_instances_snapshots_and_freezing()


@pytest.mark.parametrize("way", ["workers", "central"])
@pytest.mark.slow
def test_so_they_do_on_workers_their_replacements_and_servers(ray_cluster, way):
    check_instances_snapshots_and_freezing(**WAYS[way])


@pytest.mark.slow
def test_an_evaluation_plays_the_instances(ray_cluster):
    with league("rock", policies={"main": habit(2), "rock": habit(1)}) as stream:
        assert [episode.agents["player_0"].episode_return for episode in stream.evaluate(2).result(120)] == [5, 5]


@pytest.mark.slow
def test_a_server_plays_a_lone_instance(ray_cluster):
    with headrace.sample_stream("FrozenLake-v1", lone(), **WAYS["central"]) as stream:
        assert set(stream.next_batch(timeout=120)["actions"]) == {2}


def lone():
    policy = headrace.create_policy_for_framework("habit", Habit, {}, *headrace.env_spaces("FrozenLake-v1"))
    policy.move = 2.0
    return policy


def test_a_workers_log_probabilities_are_the_learners_for_a_module_that_was_changed_by_hand():
    config = {"module_class": torch.nn.Embedding, "module_kwargs": {"num_embeddings": 4, "embedding_dim": 3}}
    policy = TorchPolicy(Discrete(4), Discrete(3), config)
    policy.module.register_forward_hook(lambda module, obs, logits: 3 * logits)
    with duel(policy=policy, **SMALL) as stream:
        (rows,) = stream.next_batch()["default_policy"].minibatches(1, flat=True)
    np.testing.assert_allclose(policy.evaluate(rows).logp.detach(), rows["action_logp"], atol=1e-5)


class RandomFeatures(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("features", 3 * torch.randn(16, 8), persistent=False)
        self.head = torch.nn.Linear(8, 4)

    def forward(self, obs):
        return self.head(self.features[obs])


class PerWorker(TorchPolicy):
    """As in Ape-X, it sets itself up by its worker's index."""

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.module.index = torch.tensor(config["worker_index"])

    def compute_actions(self, obs, state=(), **options):
        actions, state, extras = super().compute_actions(obs, state, **options)
        return actions, state, {**extras, "index": np.full(len(actions), self.module.index.item())}


def check_random_features(policy=TorchPolicy, **options):
    config = {"module_class": RandomFeatures}
    with headrace.sample_stream("FrozenLake-v1", policy, policy_config=config, **options) as stream:
        (rows,) = stream.next_batch(timeout=120).minibatches(1, flat=True)
        logp = stream.workers.local_worker().policy.evaluate(rows).logp.detach()
    np.testing.assert_allclose(logp, rows["action_logp"], atol=1e-5)
    return rows


def test_a_subclass_has_the_learners_random_features_and_keeps_its_workers_own_settings():
    assert set(check_random_features(PerWorker, num_workers=0)["index"].tolist()) == {1}
    check_random_features(lambda *arguments: PerWorker(*arguments), num_workers=0)


def test_a_worker_has_the_random_features_that_the_learners_module_drew():
    check_random_features(num_workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [TorchPolicy, PerWorker])
def test_so_has_a_server(ray_cluster, policy):
    check_random_features(policy, **WAYS["central"])


@pytest.mark.slow
def test_a_compiled_policy_is_not_saved_without_the_features_that_only_its_graph_holds(tmp_path):
    policy = TorchPolicy(Discrete(16), Discrete(4), {"module_class": RandomFeatures, "compile": True})
    with headrace.PolicyMap() as served:
        served.add_from_state(
            "main", *worker_specs.pack(policy, worker_specs.spec_for_workers(policy.policy_spec, policy))
        )
        with pytest.raises(OptionError, match="Save the learner's own"):
            headrace.save_policies(tmp_path, served)


def test_an_instance_that_cannot_be_pickled_is_built_again_only_if_that_gives_the_same_policy():
    with duel(policies={"main": habit(0, locks=True)}, **SMALL) as stream:
        assert actions_by_policy(stream) == {"main": {0}}
        with pytest.raises(OptionError, match=r"cannot be pickled.*\['move'\] would differ.*get_state"):
            stream.workers.add_policy("paper", habit(1, locks=True))
        assert stream.workers.local_worker().policy_ids == ["main"]


def test_snapshots_beyond_capacity_keep_their_weights_out_of_memory():
    main = MLPPolicy(Discrete(4), Discrete(3), {"hidden_sizes": (500, 500)})
    with duel(policies={"main": main}, policy_map_capacity=1, **SMALL) as stream:
        tracemalloc.start()
        try:
            for index in range(20):
                stream.workers.add_policy(str(index), main)
            in_use = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert in_use < 5 * 500 * 500 * 4


def test_a_change_through_an_old_reference_reaches_the_workers_even_if_the_policy_then_goes_to_disk():
    policies = {key: mlp(0) for key in ["main", "rock", "a", "b"]}
    with league("rock", policies=policies, policy_map_capacity=1) as stream:
        local = stream.workers.local_worker()
        rock = local.get_policy("rock")
        local.get_policy("a")
        stream.next_batch()
        rock.set_weights(mlp(1).get_weights())
        del rock
        local.get_policy("b")
        settles_on(stream, {"main": {0}, "rock": {1}})


class Skilled(Habit):
    """Each episode gets a number of its own, as a tensor."""

    draws = 0

    def get_initial_state(self, batch_size):
        self.draws += batch_size
        return torch.arange(self.draws - batch_size, self.draws, dtype=torch.float32, requires_grad=True)

    def compute_actions(self, obs, state, **options):
        assert type(state) is np.ndarray
        return np.zeros(len(obs), int), torch.tensor(state, requires_grad=True), {"skill": state}


def check_initial_states(env, **options):
    with headrace.sample_stream(env, Skilled, num_envs_per_worker=3, **SMALL, **options) as stream:
        batches = [stream.next_batch(timeout=120) for _ in range(12)]
    parts = [batch.get("default_policy", batch) for batch in batches]
    skills = np.concatenate([part["skill"][(part["t"] == 0) & part.get("valid", True)] for part in parts])
    assert len(set(skills)) == len(skills) > 20


PAIR = partial(Comers, {"a": range(3), "b": range(3)})


def test_each_agent_gets_an_initial_state_of_its_own_in_each_episode():
    check_initial_states(PAIR, num_workers=0)


@pytest.mark.parametrize("env", [PAIR, partial(CountingEnv, 3)], ids=["league", "vector"])
@pytest.mark.slow
def test_a_server_is_asked_for_the_initial_state_of_each_episode(ray_cluster, env):
    check_initial_states(env, **WAYS["central"])


class Seeded(Comers):
    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: {"level": 2**53 + 1, "seed": 123_456_789} for agent in infos}


def test_whole_numbers_in_an_agents_info_stay_exact():
    env = partial(Seeded, {"a": range(3), "b": range(2)})
    rounding = headrace.sample_stream(env, num_workers=0, info_keys=["seed"], **SMALL)
    with rounding, pytest.raises(headrace.HeadraceError, match="would round"):
        rounding.next_batch()
    with headrace.sample_stream(env, num_workers=0, info_keys={"seed": -1}, **SMALL) as stream:
        part = stream.next_batch()["default_policy"]
        assert set(part["info"]["seed"][part["valid"]].tolist()) == {123_456_789}
        assert stream.pop_episodes()[0].info["a"] == {"level": 2**53 + 1, "seed": 123_456_789}
