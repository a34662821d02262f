import copy

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import headrace
from headrace import HeadraceError, MLPPolicy, RandomPolicy, connectors, create_policy_for_framework
from headrace.core import nest
from headrace.policies.connectors.chain import Connectors

PAIR = Box(-np.inf, np.inf, (2,))


def normaliser():
    return Connectors([connectors.NormalizeObservations()], PAIR, Discrete(2))


def observe(pipeline, rows, learn=True):
    return pipeline.observe(rows, pipeline.initial_state(len(rows)), learn=learn)[0]


def test_statistics_merged_over_workers_are_those_of_all_rows_once():
    rng, learner, workers, seen = np.random.default_rng(0), normaliser(), [normaliser(), normaliser()], []
    for _ in range(3):
        for index, worker in enumerate(workers):
            for rows in (1, 7):
                seen.append(rng.normal(1e6 + 5 * index, 2, (rows, 2)))
                observe(worker, seen[-1])
                worker.set_state(learner.get_state())
            learner.merge_updates(worker.drain_updates())
            assert worker.drain_updates() is None
    rows = np.concatenate(seen)
    assert learner.get_state()[0]["count"] == len(rows)
    np.testing.assert_allclose(observe(learner, rows, learn=False), (rows - rows.mean(0)) / rows.std(0), atol=1e-5)


def test_evaluation_learns_nothing_and_a_copy_reports_nothing_twice():
    pipeline = normaliser()
    observe(pipeline, np.eye(2))
    before = pipeline.get_state()
    assert observe(pipeline, np.full((3, 2), 1e9), learn=False).max() == 10
    with pytest.raises(HeadraceError, match="NaN"):
        observe(pipeline, np.full((1, 2), np.nan))
    np.testing.assert_equal(pipeline.get_state(), before)
    assert copy.deepcopy(pipeline).drain_updates() is None
    assert pipeline.drain_updates()["0"]["count"] == 2


def test_each_row_stacks_the_frames_of_its_own_episode():
    pipeline = Connectors([connectors.StackFrames(3)], Box(0, 99, (1,), np.uint8), Discrete(2))
    state = pipeline.initial_state(2)
    for frames in ([1, 11], [2, 12]):
        _, state = pipeline.observe(np.uint8(frames)[:, None], state, learn=True)
    state = nest.where(np.array([False, True]), pipeline.initial_state(2), state)
    before = copy.deepcopy(state)
    stacked, _ = pipeline.observe(np.uint8([[3], [50]]), state, learn=True)
    assert stacked[..., 0].tolist() == [[1, 2, 3], [50, 50, 50]] and stacked[0] in pipeline.observation_space
    np.testing.assert_equal(state, before)


def test_an_episode_starts_with_no_previous_action_or_reward():
    pipeline = Connectors([connectors.PreviousActionAndReward()], PAIR, Discrete(2))
    first, state = pipeline.observe(np.ones((2, 2)), pipeline.initial_state(2), learn=True)
    state = nest.where(np.array([False, True]), pipeline.initial_state(2), state)
    second, _ = pipeline.observe(np.ones((2, 2)), state, np.array([1, 0]), np.array([7.0, 8.0]), learn=True)
    assert first.tolist() == [[1, 1, 0, 0, 0]] * 2
    assert second.tolist() == [[1, 1, 0, 1, 7], [1, 1, 0, 0, 0]] and second[0] in pipeline.observation_space


def test_an_image_keeps_its_shape_beside_the_previous_action():
    pipeline = Connectors([connectors.PreviousActionAndReward(reward=False)], Box(0, 9, (4, 4), np.uint8), PAIR)
    obs = nest.take(observe(pipeline, np.ones((1, 4, 4), np.uint8)), 0)
    assert obs in pipeline.observation_space and obs["obs"].shape == (4, 4) and obs["previous"].shape == (2,)


def test_actions_are_rescaled_and_then_clipped():
    pipeline = Connectors([connectors.RescaleActions(), connectors.ClipActions()], PAIR, Box(10, 20, (4,)))
    assert pipeline.action_space == Box(-1, 1, (4,))
    assert pipeline.act(np.array([[-1, 0, 0.5, 3]])).tolist() == [[10, 15, 17.5, 20]]


@pytest.mark.parametrize("kind", [MLPPolicy, RandomPolicy])
def test_the_constructor_and_the_factory_build_the_same_pipeline(kind):
    raw = Dict(cell=Discrete(3), speed=PAIR)
    config = {"connectors": [connectors.FlattenObservations(), connectors.StackFrames(2)], "seed": 3}
    direct, made = kind(raw, Discrete(2), config), create_policy_for_framework("a", kind, config, raw, Discrete(2))
    for policy in (direct, made):
        assert policy.observation_space.shape == (2, 5) and policy.policy_spec.observation_space == raw
        obs = {"cell": np.array([1]), "speed": np.array([[4, 5]])}
        stacked, _ = policy.connectors.observe(obs, policy.connectors.initial_state(1), learn=True)
        assert stacked.tolist() == [[[0, 1, 0, 4, 5]] * 2]
    np.testing.assert_equal(direct.get_weights(), made.get_weights())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [connectors.NormalizeObservations()], "FlattenObservations"),
        (lambda: [connectors.RescaleActions()], "finite bounds"),
        (lambda: [connectors.RescaleActions(1, 1)], "below high"),
        (lambda: [connectors.StackFrames(0)], "num_frames"),
        (lambda: [connectors.ClipActions], "an instance"),
        (lambda: connectors.ClipActions(), "a list"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(make, cause):
    with pytest.raises(HeadraceError, match=cause):
        MLPPolicy(Discrete(3), PAIR, {"connectors": make()})


GOAL = Dict(
    [
        ("x", PAIR),
        ("image", Box(0, 255, (2, 1), np.uint8)),
        ("action_mask", Box(0, 1, (2,))),
        ("in", Dict(y=Box(0, 9, ()))),
    ]
)


@pytest.mark.parametrize(("keys", "changed"), [(None, {"x", "in"}), (["image", "in"], {"image", "in"})])
def test_only_the_chosen_parts_of_a_dict_are_standardised(keys, changed):
    learner, worker = (Connectors([connectors.NormalizeObservations(keys=keys)], GOAL, Discrete(2)) for _ in range(2))
    obs = RandomPolicy(GOAL, GOAL, {"seed": 0}).compute_actions(np.zeros(20)).actions
    worker.begin(obs, 20, learn=True)
    learner.merge_updates(worker.drain_updates())
    seen, _ = learner.begin(obs, 20, learn=False)
    assert list(seen) == list(learner.observation_space) == list(GOAL)
    assert learner.observation_space.contains(nest.map_leaves(lambda leaf: np.asarray(leaf[0]), seen))
    for key in GOAL:
        [raw], [found] = nest.leaves(obs[key]), nest.leaves(seen[key])
        np.testing.assert_allclose(found, (raw - raw.mean(0)) / raw.std(0) if key in changed else raw, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"), [(["z"], "the key 'z'"), (["n"], "needs a Box"), (None, "no Box of floats"), ("n", "list")]
)
def test_parts_that_cannot_be_standardised_are_named(keys, message):
    with pytest.raises(HeadraceError, match=message):
        Connectors([connectors.NormalizeObservations(keys=keys)], Dict(n=Discrete(2)), Discrete(2))


def test_a_frozen_normaliser_keeps_the_statistics_that_it_is_given():
    trained, frozen = normaliser(), Connectors([connectors.NormalizeObservations(frozen=True)], PAIR, Discrete(2))
    observe(trained, np.eye(2))
    frozen.set_state(trained.get_state())
    np.testing.assert_allclose(observe(frozen, np.full((3, 2), 2.0)), 3, rtol=1e-5)
    assert frozen.drain_updates() is None


def test_freezing_reaches_the_workers_and_a_checkpoint(tmp_path):
    policy = MLPPolicy(*headrace.env_spaces("CartPole-v1"), {"connectors": [connectors.NormalizeObservations()]})
    with headrace.sample_stream("CartPole-v1", policy, num_workers=0, broadcast_interval=1) as stream:
        stream.next_batch()
        policy.connectors.freeze()
        frozen = policy.connectors.get_state()
        for _ in range(3):
            stream.next_batch()
        for each in (policy, stream.workers.as_fleet().inline_worker().policy):
            np.testing.assert_equal(each.connectors.get_state(), frozen)
        headrace.save_policies(tmp_path, {"p": policy})
        policy.connectors.freeze(False)
        for _ in range(3):
            stream.next_batch()
        assert policy.connectors.get_state()[0]["count"] > frozen[0]["count"] > 0
    assert headrace.load_policies_from_checkpoint(tmp_path)["p"].connectors.listed[0].is_frozen
