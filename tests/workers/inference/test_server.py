"""RayInferenceWorkerSet. Where calls must share a pass, the server waits for all of them, not for a time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import headrace
from headrace import DataFrame, HeadraceError, MLPPolicy, ParameterServer, PolicySpec, RayInferenceWorkerSet
from headrace.testing import CountingPolicy
from tests.support import assert_same, eventually

OBS, ACTIONS = Box(-1e6, 1e6, (2,)), Discrete(4)


class Echo(CountingPolicy):
    """Says what it saw, and how many rows its pass had. It cannot bear a negative number."""

    def compute_actions(self, obs, state, **options):
        if (obs < 0).any():
            raise ValueError("a negative observation")
        actions, state, extras = super().compute_actions(obs, state, **options)
        return actions, state, extras | {"seen": obs, "pass_size": np.full(len(obs), len(obs))}


def playing(policy_class=Echo, members=("p",), probabilities=None, **config):
    strategy = headrace.StrategySpec("s", members, probabilities, PolicySpec(policy_class, config=config))
    return {"strategy_specs": {"a": strategy, "b": strategy}}


def published(**weights):
    parameters = ParameterServer()
    for policy_id, own in (weights or {"p": {"action": 1}}).items():
        parameters.set_weights("s", policy_id, own)
    return parameters


def serving(parameters=None, spaces=(OBS, ACTIONS), **options):
    options = {"max_wait_s": 0, "seed": 0} | options
    return RayInferenceWorkerSet("team", *spaces, parameters or published(), ["a", "b"], **options)


def frame(rows, value=0, agent="a", evaluate=False, **data):
    return DataFrame(agent, {"obs": np.full((rows, 2), value)} | data, {"env_num": rows, "evaluate": evaluate})


def ask(server, request, config=None):
    return server.compute_action([request], config or playing())[0].data


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return [threads.submit(ask, server, request) for request in requests]


def test_a_strategy_that_comes_with_another_class_or_config_is_refused_and_not_played_as_the_first():
    with serving() as server:
        ask(server, frame(1), playing(size=[1, np.ones(2)]))
        for other in (playing(size=[2, np.ones(2)]), playing(CountingPolicy, size=[1, np.ones(2)])):
            with pytest.raises(HeadraceError, match="another id"):
                ask(server, frame(1), other)
        assert ask(server, frame(1), playing(size=[1, np.ones(2)]))["actions"].tolist() == [1]


def test_frames_are_answered_in_order_with_their_identifier_and_metadata_at_one_rank():
    frames = [frame(3, 7, "b"), frame(1, 8, "a", evaluate=True)]
    with serving() as server:
        answers = server.compute_action(frames, playing())
    assert [(a.identifier, a.meta_data) for a in answers] == [(f.identifier, f.meta_data) for f in frames]
    for answer, rows, value in zip(answers, (3, 1), (7, 8), strict=True):
        assert answer.data["seen"].tolist() == [[value] * 2] * rows
        named = {name: answer.data[name].tolist() for name in ("actions", "state", "policy_id", "weights_version")}
        assert named == {
            "actions": [1] * rows,
            "state": [1] * rows,
            "policy_id": ["p"] * rows,
            "weights_version": [0] * rows,
        }


@pytest.mark.parametrize("flag", ["terminateds", "truncateds"])
def test_state_goes_on_and_resets_only_at_an_episodes_end(flag):
    with serving() as server:
        answer = ask(server, frame(3, state=np.array([4, 5, 6]), **{flag: [False, True, False]}))
    assert answer["state"].tolist() == [5, 1, 7]


def test_eight_callers_share_one_pass_and_each_gets_its_own_rows():
    with serving(num_callers=8, max_wait_s=60) as server:
        calls = together(server, [frame(n, n, state=np.arange(n) + 10 * n) for n in range(1, 9)])
        stats = server.stats()
    for n, answer in enumerate((call.result() for call in calls), 1):
        assert answer["seen"].tolist() == [[n, n]] * n
        assert answer["state_in"].tolist() == list(range(10 * n, 11 * n))
        assert set(answer["pass_size"]) == {36}
    counts = [stats[name] for name in ("num_requests", "num_forward_passes", "batch_size_mean", "batch_size_max")]
    assert counts == [8, 1, 36, 36]
    assert min(stats[phase] for phase in ("check_s", "queue_s", "weights_s", "forward_s")) > 0


def test_a_pass_holds_at_most_max_batch_size_rows():
    with serving(max_batch_size=6, max_wait_s=60) as server:
        assert {call.result()["pass_size"][0] for call in together(server, [frame(3)] * 8)} == {6}


@pytest.mark.parametrize("max_wait_s", [0.01, None])
def test_a_lone_caller_is_answered_after_max_wait(max_wait_s):
    with serving(num_callers=8, max_wait_s=max_wait_s) as server:
        assert ask(server, frame(2))["pass_size"].tolist() == [2, 2]


def test_a_masked_action_is_never_chosen_and_probabilities_are_the_softmax_of_the_logits():
    random, config = np.random.default_rng(0), {"hidden_sizes": (), "emit_logits": True, "value_head": True}
    weights = {name: random.normal(size=w.shape) for name, w in MLPPolicy(OBS, ACTIONS, config).get_weights().items()}
    obs, mask, rows = random.normal(size=(2000, 2)), random.random((2000, 4)) < 0.4, np.arange(2000)
    mask[rows, rows % 4] = True
    with serving(published(p=weights)) as server:
        answer = ask(server, frame(2000, obs=obs, action_mask=mask), playing(MLPPolicy, **config))
    assert mask[rows, answer["actions"]].all()
    odds = np.exp(obs @ weights["w0"] + weights["b0"]) * mask
    for scaled in (odds, np.exp(answer["logits"])):
        np.testing.assert_allclose(answer["action_probs"], scaled / scaled.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(np.exp(answer["action_logp"]), answer["action_probs"][rows, answer["actions"]], 1e-4)
    np.testing.assert_allclose(answer["vf_preds"], obs @ weights["value_w"] + weights["value_b"], atol=1e-5)


def test_nested_spaces_work():
    spaces = Dict(x=OBS, y=Tuple([Discrete(3), OBS])), Dict(move=Discrete(2), aim=Box(-1, 1, (3,)))
    obs = {"x": np.zeros((1, 2)), "y": (np.array([2]), np.ones((1, 2)))}
    with serving(published(p={}), spaces) as server:
        actions = ask(server, frame(1, obs=obs), playing(headrace.RandomPolicy))["actions"]
    assert {name: part.shape for name, part in actions.items()} == {"move": (1,), "aim": (1, 3)}


def test_a_member_is_drawn_once_an_episode_and_its_rows_come_back_in_place():
    config = playing(members=["p", "q"], probabilities=[0.3, 0.7])
    obs, ended = np.arange(2000).reshape(1000, 2), np.arange(1000) >= 500
    with serving(published(p={"action": 1}, q={"action": 2}), capacity=1) as server:
        first = ask(server, frame(1000), config)["policy_id"]
        second = ask(server, frame(1000, obs=obs, policy_id=first, terminateds=ended), config)
    assert np.mean(first == "p") == pytest.approx(0.3, abs=0.05)
    same = second["policy_id"] == first
    assert same[~ended].all() and not same[ended].all()
    assert (second["actions"] == np.where(second["policy_id"] == "p", 1, 2)).all()
    assert (second["seen"] == obs).all()


def test_weights_load_only_when_their_version_changed():
    with serving(parameters := published()) as server:
        answers = [ask(server, frame(1)) for _ in range(3)]
        parameters.set_weights("s", "p", {"action": 3})
        answers += [ask(server, frame(1)) for _ in range(3)]
        assert server.stats()["num_weight_loads"] == 2
    assert [(a["actions"][0], a["weights_version"][0]) for a in answers] == [(1, 0)] * 3 + [(3, 1)] * 3


@pytest.mark.parametrize("spaces", [(None, None), (OBS, None)])
def test_a_strategy_without_spaces_needs_both_of_the_servers(spaces):
    with serving(spaces=spaces) as server, pytest.raises(HeadraceError, match="strategy 's' lacks a space"):
        ask(server, frame(1))


def test_a_member_without_published_weights_is_an_error():
    with serving() as server, pytest.raises(HeadraceError, match="No weights are published for policy 'new'"):
        ask(server, frame(1), playing(members=["new"]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (frame(2, agent="stranger"), "not agent 'stranger'"),
        (DataFrame("a", {}), "needs a dict with 'obs'"),
        (frame(2, obs=np.zeros((2, 5))), r"shape \(2, 5\)"),
        (frame(2, obs=np.zeros((3, 2))), "env_num first"),
        (frame(2, obs=[["x", "y"]] * 2), "no array of numbers"),
        (frame(2, terminateds=[True]), "'terminateds' of shape"),
        (frame(2, policy_id=["p", "typo"]), "'typo', which is no member"),
        (frame(2, observation=0), "observation"),
    ],
)
def test_a_malformed_request_is_refused_before_it_is_queued(bad, message):
    with serving() as server:
        with pytest.raises(HeadraceError, match=message):
            ask(server, bad)
        assert ask(server, frame(1))["actions"].tolist() == [1]
        assert (server.stats()["num_errors"], server.stats()["num_requests"]) == (1, 1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [(frame(2, -1), "a negative observation"), (frame(2, state=np.zeros((2, 9))), "'state' has rows")],
)
def test_a_request_that_spoils_a_shared_pass_fails_alone(bad, message):
    with serving(num_callers=3, max_wait_s=60) as server:
        before, culprit, after = together(server, [frame(1, 5), bad, frame(1, 6)])
    assert (before.result()["seen"].tolist(), after.result()["seen"].tolist()) == ([[5, 5]], [[6, 6]])
    with pytest.raises(HeadraceError, match=message):
        culprit.result()


def test_a_full_queue_and_a_stuck_pass_end_in_errors():
    entered, release = threading.Event(), threading.Event()

    class Stuck(Echo):
        def compute_actions(self, obs, state, **options):
            entered.set()
            release.wait(60)
            return super().compute_actions(obs, state, **options)

    with serving(max_queued_requests=1, timeout_s=0.1) as server:
        for message in ("gave no answer", "gave no answer", "max_queued_requests"):
            with pytest.raises(HeadraceError, match=message):
                ask(server, frame(1), playing(Stuck))
            assert entered.wait(60)
        release.set()


def test_shutdown_fails_waiting_and_later_calls_and_is_idempotent():
    server = serving(num_callers=2, max_wait_s=60)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(ask, server, frame(1))
        eventually(lambda: server._batcher._queue)
        server.shutdown()
    server.shutdown()
    with pytest.raises(HeadraceError, match="while this call waited"):
        waiting.result()
    with pytest.raises(HeadraceError, match="shut down"):
        ask(server, frame(1))


def test_save_writes_every_member_on_its_newest_weights(tmp_path):
    old, new, idle = (MLPPolicy(OBS, ACTIONS, {"seed": seed}).get_weights() for seed in range(3))
    with serving(parameters := published(p=old, q=idle), capacity=1) as server:
        ask(server, frame(1), playing(MLPPolicy, ["p", "q"], [1, 0]))
        parameters.set_weights("s", "p", new)
        server.save(tmp_path)
    loaded = headrace.load_policies_from_checkpoint(tmp_path)
    assert_same({key: policy.get_weights() for key, policy in loaded.items()}, {"p": new, "q": idle})


def test_as_an_actor_it_shares_passes_and_reads_a_parameter_servers_actor(ray_cluster):
    parameters = ray.remote(ParameterServer).remote()
    ray.get(parameters.set_weights.remote("s", "p", {"action": 2}), timeout=60)
    server = RayInferenceWorkerSet.as_remote().remote(
        "team", OBS, ACTIONS, parameters, ["a"], num_callers=8, max_wait_s=60
    )
    refs = [server.compute_action.remote([frame(1, state=np.array([n]))], playing(CountingPolicy)) for n in range(8)]
    answers = [answer.data for (answer,) in ray.get(refs, timeout=120)]
    assert [(a["actions"][0], a["state"][0]) for a in answers] == [(2, n + 1) for n in range(8)]
    assert ray.get(server.stats.remote(), timeout=60)["num_forward_passes"] == 1
