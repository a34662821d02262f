"""What envs and policies are told of their worker, and envs that the learner's process cannot make."""

import os
import socket
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo.classic import rps_v2, tictactoe_v3

import headrace
from headrace import HeadraceError, MLPPolicy, RandomPolicy, RolloutWorker, WorkerContext, sample_stream, worker_context
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import TAXI, fresh, kill, read_until

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPACES = {"observation_space": CountingEnv().observation_space, "action_space": CountingEnv().action_space}


class Aware(CountingEnv):
    def __init__(self, **options):
        super().__init__(**options)
        self.made_in = worker_context()

    def now(self):
        return worker_context()

    def in_a_thread(self):
        found = []
        thread = threading.Thread(target=lambda: found.append(worker_context()))
        thread.start()
        thread.join()
        return found[0]


class Clock(CountingPolicy):
    def __init__(self, observation_space, action_space, config):
        super().__init__()
        self.made_in, self.config = worker_context(), config

    def compute_actions(self, obs, state, *, timestep, **options):
        told = {"timestep": timestep, "made_for": self.made_in.worker_index, "config": self.config["worker_index"]}
        told |= {"index": worker_context().worker_index, "life": worker_context().num_restarts}
        return *super().compute_actions(obs, state)[:2], {name: np.full(len(obs), x) for name, x in told.items()}


def test_envs_and_policies_know_their_place_in_this_process_too(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    made = []
    with sample_stream(lambda: made.append(Aware()) or made[-1], Clock, num_workers=0, num_envs_per_worker=2) as stream:
        assert set(stream.next_batch()["index"]) == {1}
        learners = stream.workers.local_worker().policy.made_in
        assert stream.workers.call("now") == [WorkerContext(1, 1, None, 2, None, 0, 3)] * 2
        assert worker_context() == WorkerContext()
    assert learners == WorkerContext(0, 1, None, 2, None, 0, 3)
    assert [env.made_in for env in made] == [WorkerContext(w, 1, e, 2, None, 0, 3) for w, e in [(0, 0), (1, 0), (1, 1)]]


def test_seeds_repeat_and_differ_between_envs_policies_workers_and_resumed_runs(tmp_path):
    def seeds(worker_index):
        made = []
        with RolloutWorker(
            lambda: made.append(Aware()) or made[-1], Clock, 3, seed=5, worker_index=worker_index
        ) as one:
            assert one.policy.made_in.seed == one.policy.config["seed"]
            return [holder.made_in.seed for holder in (*made, one.policy)]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 8
    with sample_stream(Aware, num_workers=0, seed=5) as first:
        first.save(tmp_path / "state.zip")
        with sample_stream(Aware, num_workers=0, seed=5, resume_from=tmp_path / "state.zip") as second:
            assert first.workers.get_attr("made_in")[0].seed != second.workers.get_attr("made_in")[0].seed


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_two_workers_of_two_envs_hold_four_distinct_ports_which_a_replacement_takes_over(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        base = 20_000 + probe.getsockname()[1] % 1000 * 8

    class Listening(Aware):
        def __init__(self):
            super().__init__(step_seconds=0.0005)
            wanted = base + self.made_in.worker_index * self.made_in.num_envs + self.made_in.env_index
            self.socket = socket.create_server(("127.0.0.1", wanted))

        def port(self):
            return self.socket.getsockname()[1]

    options = {"num_envs_per_worker": 2, "rollout_fragment_length": 10, "train_batch_size": 40, "seed": 0}
    with sample_stream(Listening, Clock, output=tmp_path, output_max_rows_per_file=20, **SPACES, **options) as stream:
        workers = stream.workers
        assert workers.call("port") == [base + 2, base + 3, base + 4, base + 5]
        seeds = [context.seed for context in workers.get_attr("made_in")]
        batches = read_until(stream, lambda batches: (fresh(batches, "index") == 1).sum() > 200)
        kill(workers.remote_workers()[0])
        batches += read_until(stream, lambda batches: batches[-1]["life"].any())
        assert workers.call("port") == [base + 2, base + 3, base + 4, base + 5]
        assert len({*seeds, *[context.seed for context in workers.get_attr("made_in")]}) == 6
        told = [(one.worker_index, one.num_workers, one.num_restarts) for one in workers.call("in_a_thread")]
        assert told == [(1, 2, 1), (1, 2, 1), (2, 2, 0), (2, 2, 0)]
        workers.resize(3)
        assert [(one.worker_index, one.num_workers) for one in workers.call("now")[::2]] == [(1, 3), (2, 3), (3, 3)]
        batches += read_until(stream, lambda batches: 3 in batches[-1]["index"])
    index, life, timestep = (fresh(batches, name) for name in ("index", "life", "timestep"))
    assert index.tolist() == fresh(batches, "made_for").tolist() == fresh(batches, "config").tolist()
    assert timestep[(index == 1) & (life == 1)].min() > timestep[(index == 1) & (life == 0)].max() > 0
    assert timestep[index == 3].min() > 200
    assert "Restart 1 of 5 in 0.1 s: worker 1 (" in caplog.text
    assert sorted(path.name for path in tmp_path.glob("*/*/*")) == ["worker-00001", "worker-00002", "worker-00003"]


@pytest.mark.parametrize("env", [CountingEnv, rps_v2.env])
def test_the_timestep_goes_on_after_a_resume(tmp_path, env):
    def timesteps(batch):
        return (batch if isinstance(batch, headrace.SampleBatch) else batch["default_policy"])["timestep"]

    with sample_stream(env, Clock, num_workers=0) as stream:
        before = timesteps([stream.next_batch() for _ in range(2)][-1])
        stream.save(tmp_path / "state.zip")
    with sample_stream(env, Clock, num_workers=0, resume_from=tmp_path / "state.zip") as stream:
        assert before.max() < timesteps(stream.next_batch()).min() < before.max() + 200


def test_a_state_without_timesteps_goes_on_from_the_steps_that_it_counted():
    with sample_stream(
        CountingEnv, Clock, num_workers=0, resume_without=["replay"], resume_from=FIXTURES / "aggregator_state_v1.zip"
    ) as stream:
        assert stream.stats()["num_steps_sampled"] == stream.next_batch()["timestep"].min() > 0


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_the_timestep_outlives_an_inference_server():
    options = {"num_workers": 1, "rollout_fragment_length": 10, "train_batch_size": 10, "inference": "central"}
    with sample_stream(CountingEnv, Clock, **options) as stream:
        batches = [stream.next_batch() for _ in range(5)]
        kill(stream.workers.inference_servers()[0])
        batches += [stream.next_batch() for _ in range(10)]
    assert fresh(batches, "timestep").tolist() == list(range(150))


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_with_the_contexts_seed_envpools_workers_start_from_different_states():
    def make():
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1, seed=worker_context().seed)

    def first_states():
        with sample_stream(make, seed=0, deterministic=True, train_batch_size=400) as stream:
            batch = stream.next_batch()
            assert {episode.info["elapsed_step"] - episode.length for episode in stream.pop_episodes()} == {0}
        return batch["obs"][batch["t"] == 0].tolist()

    states = first_states()
    assert len({tuple(state) for state in states}) == len(states) > 8
    assert states == first_states()


@pytest.mark.usefixtures("ray_cluster")
def test_with_declared_spaces_no_env_is_made_in_the_learners_process():
    learner = os.getpid()

    def licensed():
        assert os.getpid() != learner
        return gymnasium.make("CartPole-v1")

    observations, actions = headrace.env_spaces("CartPole-v1")
    with sample_stream(licensed, MLPPolicy, observation_space=observations, action_space=actions) as stream:
        assert stream.next_batch()["obs"].shape == (500, 4)
        assert len(stream.evaluate(2).result(60)) == 2


@pytest.mark.usefixtures("ray_cluster")
def test_an_id_may_name_a_module_that_only_the_workers_can_import(tmp_path, monkeypatch):
    (tmp_path / "licensed_simulator.py").write_text(
        f"import os, gymnasium\nif os.getpid() == {os.getpid()}:\n    raise ImportError('no licence')\n"
        "gymnasium.register('Licensed-v0', 'headrace.testing:CountingEnv')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with sample_stream("licensed_simulator:Licensed-v0", num_workers=1, **SPACES) as stream:
        assert stream.next_batch().count == 500


def test_the_declared_order_of_keys_counts_and_each_agent_has_its_own_spaces():
    observations, actions = headrace.env_spaces(tictactoe_v3.env)
    turned = {agent: Dict(list(space.items())[::-1]) for agent, space in observations.items()}
    with sample_stream(tictactoe_v3.env, num_workers=0, observation_space=turned, action_space=actions) as stream:
        assert list(stream.next_batch()["default_policy"]["obs"]) == list(turned["player_1"].keys())


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("env", "changes", "said"),
    [
        (CountingEnv, {"action_space": Discrete(3)}, r"action_space is declared as Discrete\(3\), but the env's is"),
        (CountingEnv, {"observation_space": Box(0, 1, (4,), np.int64)}, "observation_space is declared as Box"),
        (rps_v2.env, {}, "a dict with each agent's space"),
        (partial(gymnasium.vector.SyncVectorEnv, [CountingEnv] * 3), {}, "give num_envs_per_worker=3"),
    ],
)
def test_a_worker_refuses_an_env_that_is_not_as_declared_without_trying_again(
    request, env, changes, said, num_workers, caplog
):
    if num_workers:
        request.getfixturevalue("ray_cluster")
    with pytest.raises(HeadraceError, match=said), sample_stream(env, num_workers=num_workers, **SPACES | changes) as s:
        s.next_batch()
    assert "Restart" not in caplog.text


@pytest.mark.parametrize(
    "spaces",
    [{"action_space": Discrete(2)}, SPACES | {"action_space": 2}, SPACES | {"action_space": {"a": Discrete(2)}}],
)
def test_half_a_declaration_is_refused(spaces):
    with pytest.raises(HeadraceError, match="action_space"):
        sample_stream(CountingEnv, **spaces)


@pytest.mark.parametrize("use", [True, False])
def test_masks_can_be_ignored(use):
    with RolloutWorker(TAXI, seed=0, use_action_mask=use) as worker:
        batch = worker.sample(num_timesteps=200)
    assert ("action_mask" in batch) == use == (batch["rewards"].min() > -10)
    with RolloutWorker(tictactoe_v3.env, seed=0, use_action_mask=use) as worker:
        moves = worker.sample()["default_policy"]
    legal = moves["obs"]["action_mask"][np.arange(moves.count), moves["actions"]][moves["valid"]]
    assert ("action_mask" in moves) == use == legal.all()
    policy, info = RandomPolicy(Discrete(1), Discrete(9), {"seed": 0}), {"action_mask": np.arange(9) == 4}
    answers = [headrace.local_policy_inference(policy, 0, 0, 0, info=info, use_action_mask=use) for _ in range(9)]
    assert all(action == 4 for ((action, _, _),) in answers) == use
