"""Removing, freezing, unfreezing, changing and saving a league's policies, in rock-paper-scissors."""

import gc
import os
import tempfile
import weakref
from collections import Counter, defaultdict
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from gymnasium.spaces import Discrete
from pettingzoo.classic import rps_v2, tictactoe_v3

import headrace
from headrace import HeadraceError, MLPPolicy, OptionError, PolicySpec, RandomPolicy, StrategySpec
from headrace.connectors import FlattenObservations, NormalizeObservations
from headrace.testing import CountingPolicy
from tests.policies.test_policy_map import spill_files
from tests.support import balanced, read_until
from tests.workers.multi_agent import pool_in_a_module
from tests.workers.multi_agent.support import SMALL, actions_by_policy, against, constant, duel, mlp, rows_of

REPLAY = {"replay_proportion": 1, "replay_buffer_num_slots": 50}
WAYS = {
    "workers": {"num_workers": 1},
    "tree": {"num_workers": 1, "num_aggregation_workers": 1},
    "central": {"num_workers": 1, "inference": "central"},
}


def league(pool, make=constant, **options):
    """Each of the opponents always makes the move that it is named for."""
    policies = {"main": make(2), "rock": make(0), "paper": make(1)}
    defaults = {"policies": policies, "policies_to_train": ["main"], "policy_mapping_fn": against(pool), **SMALL}
    return duel(**defaults | options)


def both():
    return StrategySpec("pool", ["rock", "paper"])


def settles_on(stream, expected, batches=6):
    """Reads until so many batches in a row have just these actions, by policy."""

    def done(got):
        found = defaultdict(set)
        for row in (row for batch in got[-batches:] for row in rows_of(batch) if not row["replayed"]):
            found[row["policy"]].add(int(row["actions"]))
        return len(got) >= batches and found == expected

    read_until(stream, done, 60)


def test_without_frozen_steps_every_batch_is_full_of_the_learners_and_results_stay_complete():
    with league(both(), deliver_frozen=False, num_envs_per_worker=3, train_batch_size=20, **REPLAY) as stream:
        batches, stats, episodes = list(islice(stream, 20)), balanced(stream), stream.pop_episodes()
    assert {(*batch, batch.count, batch["main"].count) for batch in batches} == {("main", 20, 20)}
    assert stats["num_steps_delivered"] + stats["num_steps_replayed"] == 400 and not stats["num_steps_dropped"]
    assert stats["num_steps_delivered"] // 5 - 3 < len(episodes) == stats["episodes"]
    results = {tuple(result for agent in episode.agents.values() for result in vars_of(agent)) for episode in episodes}
    assert results == {("main", -5, 5, "rock", 5, 5), ("main", 5, 5, "paper", -5, 5)}


def vars_of(result):
    return result.policy_id, result.episode_return, result.length


def test_a_learner_that_changes_seats_still_gets_nearly_full_unrolls():
    options = {"policies": ["main", "old"], "policies_to_train": ["main"], "deliver_frozen": False}
    options["policy_mapping_fn"] = lambda agent, eps_id: "main" if (agent == "player_1") == eps_id % 2 else "old"
    with headrace.RolloutWorker(tictactoe_v3.env, None, 1, 40, 0, **options) as worker:
        assert np.mean([worker.sample()["main"]["valid"].mean() for _ in range(3)]) > 0.8


def test_games_among_frozen_policies_give_their_results_and_a_warning_but_no_batch(caplog):
    with league(both(), deliver_frozen=False, policy_mapping_fn=lambda agent: "rock", num_envs_per_worker=8) as stream:
        while not caplog.records:
            with pytest.raises(headrace.SampleTimeoutError):
                stream.next_batch(timeout=0)
        assert "must choose one of policies_to_train" in caplog.text
        assert len(stream.pop_episodes()) >= 1000 and not stream.stats()["num_steps_sampled"]


def test_resumed_replay_holds_no_frozen_steps(tmp_path):
    with league(both(), **REPLAY) as stream:
        assert len(actions_by_policy(stream, 20)) == 3
        stream.save(tmp_path / "state")
    options = {"deliver_frozen": False, "resume_from": tmp_path / "state", **REPLAY}
    with pytest.raises(OptionError, match="replay of the policies"):
        league(both(), **options)
    with league(both(), resume_without=["replay"], **options) as stream:
        assert stream.next_batch()["main"]["replayed"].any()
        assert actions_by_policy(stream, 20) == {"main": {2}}


def check_removal_and_reuse_of_an_id(**options):
    pool = both()
    with league(pool, rollout_fragment_length=3, num_envs_per_worker=4, **REPLAY, **options) as stream:
        read_until(stream, lambda got: "rock" in got[-1] and got[-1]["rock"]["replayed"].any())
        pool.remove("rock")
        stream.workers.remove_policy("rock")
        assert stream.workers.local_worker().policy_ids == ["main", "paper"]
        assert actions_by_policy(stream, 2).keys() <= {"main", "paper"}

        pool.add("rock")
        stream.workers.add_policy("rock", mlp(2))  # With other columns and no state, too.
        batches = read_until(stream, lambda got: "rock" in got[-1] and got[-1]["rock"]["replayed"].any())
        assert {row["actions"] for batch in batches for row in rows_of(batch) if row["policy"] == "rock"} == {2}
        assert {result.length for episode in stream.pop_episodes() for result in episode.agents.values()} == {5}
        assert not stream.stats()["num_worker_restarts"]


@pytest.mark.parametrize("options", [{}, {"max_policy_lag": 1}, {"keep_agents_together": True}], ids=str)
def test_a_removed_policys_rows_never_come_again_and_its_id_is_free(options):
    check_removal_and_reuse_of_an_id(**options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_policy_is_removed_from_workers_trees_and_servers(ray_cluster, way):
    check_removal_and_reuse_of_an_id(**WAYS[way])


def test_an_episode_under_way_ends_against_the_removed_policy_even_if_its_id_is_taken():
    with league("rock", rollout_fragment_length=2, train_batch_size=4) as stream:
        stream.next_batch()
        stream.workers.remove_policy("rock", policy_mapping_fn=against("paper"))
        stream.workers.add_policy("rock", constant(1), policy_mapping_fn=against("rock"))
        rows = [row for batch in islice(stream, 4) for row in rows_of(batch)]
        first, second = stream.pop_episodes()
        assert balanced(stream)["num_steps_dropped"] == 3
    assert [vars_of(episode.agents["player_1"]) for episode in (first, second)] == [("rock", 5, 5), ("rock", -5, 5)]
    assert Counter(row["policy"] for row in rows if row["eps_id"] == first.eps_id) == {"main": 3}


def test_a_stream_that_was_saved_before_a_removal_does_not_bring_the_rows_back(tmp_path):
    options = {"policies": ["main", "rock", "paper"], "policy_mapping_fn": against(pool := both()), "num_workers": 0}
    with headrace.WorkerSet(partial(rps_v2.parallel_env, max_cycles=5), seed=0, **options) as workers:
        with headrace.SimpleAggregator(workers, train_batch_size=100, seed=0, **REPLAY) as stream:
            assert len(actions_by_policy(stream, 10)) == 3
            stream.save(tmp_path / "state")
        pool.remove("rock")
        workers.remove_policy("rock")
        resume = partial(headrace.SimpleAggregator, workers, resume_from=tmp_path / "state", seed=0, **REPLAY)
        with pytest.raises(OptionError, match="replay of the policies"):
            resume()
        with resume(resume_without=["replay"]) as stream:
            batch = stream.next_batch()
    assert batch.keys() == {"main", "paper"} and batch["paper"]["replayed"].any()


def test_a_team_leaves_with_a_removed_policy():
    pool = both()
    with league(pool, keep_agents_together=True, num_envs_per_worker=8, **REPLAY) as stream:
        actions_by_policy(stream, 20)
        pool.remove("rock")
        stream.workers.remove_policy("rock")
        assert all(batch.teams(["player_0", "player_1"])["valid"].all() for batch in islice(stream, 30))


def test_removal_frees_replay_memory_and_disk_and_closes_every_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    alive, still_open = weakref.WeakSet(), Counter()

    class Counted(CountingPolicy):
        def __init__(self, observation_space, action_space, config):
            super().__init__()
            self.name = config["policy_id"]
            alive.add(self)
            still_open[self.name] += 1

        def close(self):
            still_open[self.name] -= 1

    pool = StrategySpec("pool", list("abcdef"))
    options = {"policy": Counted, "policies": ["main", *"abcdef"], "policy_map_capacity": 2, **REPLAY}
    with league(pool, rollout_fragment_length=3, **options) as stream:
        actions_by_policy(stream, 30)
        replay_bytes = stream.stats()["replay_bytes"]
        assert [file.stat().st_size > 0 for file in spill_files(tmp_path)] == [True, True]
        for policy_id in "abcdef":
            stream.workers.remove_policy(policy_id, policy_mapping_fn=lambda agent: "main")
        assert stream.stats()["replay_bytes"] < 0.7 * replay_bytes
        actions_by_policy(stream)
        gc.collect()
        assert [file.stat().st_size for file in spill_files(tmp_path)] == [0, 0]
        assert {policy.name for policy in alive} == set(+still_open) == {"main"}
    assert not any(still_open.values())


@pytest.mark.slow
def test_an_inference_server_lets_go_of_a_removed_policy_once_its_episodes_are_over(ray_cluster, tmp_path):
    env, options = partial(rps_v2.parallel_env, max_cycles=150), {"policies_to_train": ["main"], **SMALL}
    options |= {"policies": {"main": mlp(2), "rock": mlp(0)}, "policy_mapping_fn": against("rock")}
    with headrace.sample_stream(env, **options, **WAYS["central"]) as stream:
        (server,) = stream.workers.inference_servers()
        stream.next_batch(timeout=60)
        stream.workers.remove_policy("rock", policy_mapping_fn=lambda agent: "main")
        read_until(stream, lambda got: ray.get(server.__ray_call__.remote(lambda s: list(s._policies))) == ["main"])
        read_until(stream, lambda got: stream.stats()["episodes"])
        assert vars_of(stream.pop_episodes()[0].agents["player_1"]) == ("rock", 150, 150)
        assert not stream.stats()["num_worker_restarts"]
        ray.get(server.save.remote(tmp_path), timeout=60)
    assert list(headrace.load_policies_from_checkpoint(tmp_path)) == ["main"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda workers: workers.remove_policy("rock"), "while strategy 'pool' names it"),
        (lambda workers: workers.remove_policy("main"), "while the mapping"),
        (lambda workers: workers.remove_policy("typo"), "no policy 'typo'"),
        (lambda workers: workers.remove_policy("rock", policy_mapping_fn=against("typo")), "typo"),
        (lambda workers: workers.remove_policy("rock", policy_mapping_fn=against(StrategySpec("s", []))), "no members"),
        (lambda workers: workers.set_policies_to_train("rock"), "collection of policy ids"),
        (lambda workers: workers.set_policies_to_train(["rock", "typo"]), "no policy 'typo'"),
        (lambda workers: workers.set_policies_to_train([]), "no step could ever be delivered"),
    ],
)
def test_a_refused_change_changes_nothing(call, message):
    with league(both(), deliver_frozen=False) as stream:
        with pytest.raises(HeadraceError, match=message):
            call(stream.workers)
        assert stream.workers.local_worker().policy_ids == ["main", "rock", "paper"]
        assert actions_by_policy(stream, 10) == {"main": {2}}
        opponents = {episode.agents["player_1"].policy_id for episode in stream.pop_episodes()}
    assert opponents == {"rock", "paper"}


def test_a_single_agent_set_has_no_league(tmp_path):
    with headrace.WorkerSet("CartPole-v1", num_workers=0) as workers:
        for name, argument in [("remove_policy", "x"), ("set_policies_to_train", []), ("save_policies", tmp_path)]:
            with pytest.raises(OptionError, match=f"{name} is for PettingZoo envs"):
                getattr(workers, name)(argument)


def check_freezing_and_unfreezing(**options):
    main, rock = constant(2), constant(0)
    with league("rock", policies={"main": main, "rock": rock}, broadcast_interval=1, **options) as stream:
        main.action = 1  # Never broadcast.
        stream.workers.set_policies_to_train(["rock"])
        main.action, rock.action = 0, 2
        settles_on(stream, {"main": {1}, "rock": {2}})
        assert list(stream.workers.local_worker().get_weights()) == ["rock"]
        if options.get("num_workers"):
            ray.kill(stream.workers.remote_workers()[0])
            read_until(stream, lambda got: stream.stats()["num_worker_restarts"])
            settles_on(stream, {"main": {1}, "rock": {2}}, batches=15)
        stream.workers.set_policies_to_train(["main"])
        settles_on(stream, {"main": {0}, "rock": {2}})
        main.action, rock.action = 1, 1
        settles_on(stream, {"main": {1}, "rock": {2}})
        assert stream.workers.local_worker().get_policy("main") is main


def test_a_policy_is_frozen_as_it_is_now_and_unfrozen_as_the_callers_own_object():
    check_freezing_and_unfreezing()


@pytest.mark.parametrize("way", ["workers", "central"])
@pytest.mark.slow
def test_freezing_reaches_workers_servers_and_replacements(ray_cluster, way):
    check_freezing_and_unfreezing(**WAYS[way])


def test_an_unfrozen_snapshot_trains_apart_from_the_policy_that_it_was_taken_of():
    main = mlp(2)
    with duel(policies={"main": main}, broadcast_interval=1, **SMALL) as stream:
        stream.workers.add_policy("old", main, policy_mapping_fn=against("old"))
        stream.workers.set_policies_to_train(["main", "old"])
        stream.workers.local_worker().get_policy("old").set_weights(mlp(0).get_weights())
        settles_on(stream, {"main": {2}, "old": {0}})


@pytest.mark.parametrize("kind", ["trained before", "given", "in a map"])
def test_a_policy_whose_weights_were_set_while_frozen_is_unfrozen_with_them_as_the_callers_own_object(kind):
    with headrace.PolicyMap() as given:
        policies = given if kind == "in a map" else {}
        policies["main"], policies["rock"] = mlp(2), (rock := mlp(0))
        first = ["rock"] if kind == "trained before" else ["main"]
        with league("rock", policies=policies, policies_to_train=first, broadcast_interval=1) as stream:
            stream.workers.set_policies_to_train([])
            stream.workers.local_worker().set_weights({"rock": mlp(1).get_weights()})
            stream.workers.set_policies_to_train(["rock"])
            assert actions_by_policy(stream)["rock"] == {1}
            rock.set_weights(mlp(2).get_weights())
            assert actions_by_policy(stream)["rock"] == {2}


def test_training_that_came_after_a_change_to_the_frozen_copy_is_not_undone_by_unfreezing():
    with league("rock", policies={"main": (main := mlp(2)), "rock": mlp(0)}) as stream:
        stream.workers.set_policies_to_train([])
        stream.workers.local_worker().set_weights({"main": mlp(1).get_weights()})
        assert actions_by_policy(stream)["main"] == {1}
        main.set_weights(mlp(0).get_weights())
        stream.workers.set_policies_to_train(["main"])
        assert actions_by_policy(stream)["main"] == {0}


def test_a_policy_that_is_frozen_leaves_the_batches_at_once_and_comes_back_when_unfrozen():
    with league("rock", deliver_frozen=False, num_envs_per_worker=8, **REPLAY) as stream:
        assert actions_by_policy(stream, 10) == {"main": {2}}
        for trained, action in ("rock", 0), ("main", 2):
            stream.workers.set_policies_to_train([trained])
            assert actions_by_policy(stream, 10) == {trained: {action}}
            balanced(stream)


def test_the_weights_channel_holds_one_part_a_policy_and_no_weights_of_a_frozen_one():
    with league("rock", mlp) as stream:
        for trained in ["rock", "main"] * 10:
            stream.workers.set_policies_to_train([trained])
            stream.broadcast_new_weights()
        parts = stream._engine._weights.newer_than(-1).parts
    assert {key: part.content.load() is None for (_, key), part in parts.items()} == {"main": False, "rock": True}


def test_weights_that_were_broadcast_before_a_freeze_do_not_undo_it():
    with league("rock", broadcast_interval=99) as stream:
        stream.broadcast_new_weights()  # The worker loads these only as it next samples.
        stream.workers.local_worker().get_policy("main").action = 1
        stream.workers.set_policies_to_train([])
        assert actions_by_policy(stream) == {"main": {1}, "rock": {0}}


def test_weights_from_weights_fn_are_frozen_and_saved(tmp_path):
    weights = {"main": mlp(1).get_weights()}
    with league("rock", mlp, weights_fn=lambda: weights, broadcast_interval=1) as stream:
        stream.workers.save_policies(tmp_path)
        stream.workers.set_policies_to_train([])
        weights["main"] = mlp(0).get_weights()
        settles_on(stream, {"main": {1}, "rock": {0}})
    assert move_of(headrace.load_policies_from_checkpoint(tmp_path)["main"]) == 1


def test_a_normaliser_stops_learning_when_frozen_and_goes_on_when_unfrozen():
    def seen(stream):
        actions_by_policy(stream)
        return stream.workers.local_worker().get_policy("rock").connectors.get_state()[1]["count"]

    spec = PolicySpec(MLPPolicy, config={"connectors": [FlattenObservations(), NormalizeObservations()]})
    with league("rock", policies={"main": spec, "rock": spec}, policies_to_train=None) as stream:
        before = seen(stream)
        stream.workers.set_policies_to_train(["main"])
        assert 0 < before == seen(stream)
        stream.workers.set_policies_to_train(["main", "rock"])
        assert seen(stream) > before


class Seating:
    def __init__(self, pool):
        self.pools = {"player_1": pool}

    def seat(self, agent):
        return self.pools.get(agent, "main")


def check_changes_in_place(mapping, pool, **options):
    pool.set_probabilities([1.0, 0.0])
    with league(None, policy_mapping_fn=mapping, **options) as stream:
        settles_on(stream, {"main": {2}, "rock": {0}})
        pool.set_probabilities([0.0, 1.0])
        settles_on(stream, {"main": {2}, "paper": {1}})
        local = stream.workers.local_worker()
        local.get_policy("paper").action = 0
        settles_on(stream, {"main": {2}, "paper": {0}})
        local.set_weights({"paper": {"action": 2}})
        settles_on(stream, {"main": {2}, "paper": {2}})
        pool.probabilities = [0.5, 0.6]
        with pytest.raises(OptionError, match="probabilities"):
            stream.next_batch()
        pool.probabilities = [1.0, 0.0]
        settles_on(stream, {"main": {2}, "rock": {0}})


def test_a_change_to_a_strategy_or_a_frozen_policy_takes_effect_without_workers():
    check_changes_in_place(against(pool := both()), pool)


@pytest.mark.parametrize("kind", ["closure", "method", "module"])
@pytest.mark.slow
def test_a_change_to_a_strategy_or_a_frozen_policy_reaches_the_workers(ray_cluster, kind):
    pool = pool_in_a_module.POOL if kind == "module" else both()
    mapping = {"closure": against(pool), "method": Seating(pool).seat, "module": pool_in_a_module.seat}[kind]
    check_changes_in_place(mapping, pool, **WAYS["central" if kind == "method" else "workers"])


@pytest.mark.parametrize("kind", ["method", "module"])
def test_a_strategy_that_is_replaced_by_another_reaches_the_workers(ray_cluster, monkeypatch, kind):
    seating = Seating(StrategySpec("pool", ["rock"]))
    monkeypatch.setattr(pool_in_a_module, "POOL", StrategySpec("pool", ["rock"]))
    mapping = seating.seat if kind == "method" else pool_in_a_module.seat
    with league(None, policy_mapping_fn=mapping, num_workers=1) as stream:
        settles_on(stream, {"main": {2}, "rock": {0}})
        seating.pools["player_1"] = pool_in_a_module.POOL = StrategySpec("another", ["paper"])
        settles_on(stream, {"main": {2}, "paper": {1}})


def test_a_switch_between_strategies_that_the_mapping_holds_all_along_reaches_the_workers(ray_cluster):
    easy, hard = StrategySpec("easy", ["rock"]), StrategySpec("hard", ["paper"])
    levels = SimpleNamespace(easy=easy, hard=hard, current=easy)
    with league(None, policy_mapping_fn=lambda agent: against(levels.current)(agent), num_workers=1) as stream:
        settles_on(stream, {"main": {2}, "rock": {0}})
        levels.current = hard
        settles_on(stream, {"main": {2}, "paper": {1}})


def test_a_member_that_is_no_policy_yet_is_not_drawn_and_gets_one_warning(caplog):
    with league(pool := StrategySpec("pool", ["rock"])) as stream:
        pool.add("new")
        assert actions_by_policy(stream, 10) == {"main": {2}, "rock": {0}}
        assert len(caplog.messages) == 1 and "does not draw ['new'] before add_policy()" in caplog.text
        stream.workers.add_policy("new", constant(1))
        assert actions_by_policy(stream, 10) == {"main": {2}, "rock": {0}, "new": {1}}


def test_members_that_are_no_policies_yet_hold_up_no_other_change():
    with league(pool := both()) as stream:
        pool.add("first")
        pool.add("second")
        stream.next_batch()
        pool.remove("rock")
        stream.workers.remove_policy("rock")
        stream.workers.add_policy("first", constant(0))
        assert actions_by_policy(stream, 20).keys() == {"main", "paper", "first"}
        stream.workers.add_policy("second", constant(0))
        assert "second" in actions_by_policy(stream, 20)


def test_a_strategy_that_cannot_draw_is_refused_before_it_reaches_a_worker():
    with league(pool := StrategySpec("pool", ["rock"], [1.0])) as stream:
        pool.policy_ids.append("new")
        with pytest.raises(OptionError, match="1 probabilities for 2 policy_ids"):
            stream.workers.add_policy("new", constant(1))
        pool.probabilities = [0.0, 1.0]
        stream.workers.add_policy("new", constant(1))
        settles_on(stream, {"main": {2}, "new": {1}})


@pytest.mark.parametrize("in_a_map", [False, True])
def test_a_change_to_the_object_that_a_frozen_policy_was_copied_from_leaves_it_as_it_is(in_a_map):
    with headrace.PolicyMap() as given:
        policies = given if in_a_map else {}
        policies["main"], policies["rock"] = mlp(2), mlp(0)
        with league("rock", policies=policies) as stream:
            for action in (1, 2):
                policies["rock"].set_weights(mlp(action).get_weights())
                assert actions_by_policy(stream)["rock"] == {0}


def test_changes_to_more_frozen_policies_than_fit_in_memory_all_count():
    ids = list("abcdef")
    options = {"policies": {key: mlp(0) for key in ["main", *ids]}, "policy_map_capacity": 2}
    with league(StrategySpec("pool", ids), **options) as stream:
        stream.workers.local_worker().set_weights(dict.fromkeys(ids, mlp(1).get_weights()))
        assert actions_by_policy(stream, 40) == {"main": {0}} | {key: {1} for key in ids}


def test_an_evaluation_plays_the_league_of_its_moment(ray_cluster):
    with league("rock") as stream:
        before = stream.evaluate(2)
        stream.workers.remove_policy("rock", policy_mapping_fn=against("paper"))
        stream.workers.add_policy("rock", constant(1), policy_mapping_fn=against("rock"))
        after = stream.evaluate(2)
        returns = [[one.agents["player_1"].episode_return for one in future.result(120)] for future in (before, after)]
    assert returns == [[5, 5], [-5, -5]]


def move_of(policy):
    return headrace.compute_batch_actions(policy, [3], explore=False).actions.item()


def test_the_saved_league_is_the_league_as_it_is_now(tmp_path):
    with league("rock", mlp, policy_map_capacity=1) as stream:
        workers, main = stream.workers, stream.workers.local_worker().get_policy("main")
        workers.add_policy("snapshot", main)
        workers.add_policy("random", RandomPolicy)
        workers.remove_policy("paper")
        main.set_weights(mlp(1).get_weights())
        workers.local_worker().get_policy("rock").set_weights(mlp(1).get_weights())
        workers.save_policies(tmp_path)
    loaded = headrace.load_policies_from_checkpoint(tmp_path)
    assert list(loaded) == ["main", "rock", "snapshot", "random"] and type(loaded.pop("random")) is RandomPolicy
    assert list(map(move_of, loaded.values())) == [1, 1, 2]


def test_policies_without_a_spec_are_saved_with_one_that_also_serves_their_snapshots(tmp_path):
    with duel(policies={"main": (main := constant(1))}) as stream:
        stream.workers.add_policy("snapshot", main)
        main.action = 2
        with pytest.raises(HeadraceError, match="spec"):
            stream.workers.save_policies(tmp_path)
        assert not os.listdir(tmp_path)
        stream.workers.save_policies(tmp_path, specs={"main": PolicySpec(CountingPolicy, Discrete(4), Discrete(3))})
    loaded = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[CountingPolicy])
    assert {key: policy.action for key, policy in loaded.items()} == {"main": 2, "snapshot": 1}


def test_the_policy_map_that_was_passed_in_is_never_taken_for_the_whole_league(tmp_path):
    with headrace.PolicyMap() as given:
        given["main"] = mlp(0)
        with duel(policies=given) as stream:
            headrace.save_policies(tmp_path / "before", given)
            stream.workers.add_policy("snapshot", given["main"])
        with pytest.raises(OptionError, match=r"lacks 1 policies, such as 'snapshot'.*workers\.save_policies"):
            headrace.save_policies(tmp_path / "after", given)
        headrace.save_policies(tmp_path / "asked", dict(given))
    assert [list(headrace.load_policies_from_checkpoint(folder)) for folder in tmp_path.iterdir()] == [["main"]] * 3


@pytest.mark.parametrize(("shares", "left"), [(None, None), ([0.5, 0.1, 0.4], [0.2, 0.8]), ([1, 0, 0], None)])
def test_the_other_members_of_a_strategy_keep_their_ratios(shares, left):
    strategy = StrategySpec("s", ["a", "b", "c"], shares)
    strategy.remove("a")
    assert (strategy.policy_ids, strategy.probabilities) == (["b", "c"], left and pytest.approx(left))
    with pytest.raises(OptionError, match="holds no policy 'a'"):
        strategy.remove("a")
