"""Mistakes and habits of envs and policies give the right rows, or an error that names the cause."""

import gc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import AECEnv, ParallelEnv

import headrace
from headrace import HeadraceError, MLPPolicy, RandomPolicy, RolloutWorker, local_policy_inference
from headrace.connectors import ObservationConnector, PreviousActionAndReward, RescaleActions
from headrace.testing import check_env

NUMBER, TWO = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Steps(gymnasium.Env):
    """Four steps an episode. Each argument is a function of the step's number."""

    def __init__(self, see=lambda t: [t], pay=lambda t: 1.0, tell=lambda t: {}, observations=NUMBER, actions=TWO):
        self.see, self.pay, self.tell = see, pay, tell
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.see(0), self.tell(0)

    def step(self, action):
        if isinstance(action, np.ndarray):
            action += 50
        self.t += 1
        return self.see(self.t), self.pay(self.t), self.t == 4, False, self.tell(self.t)


class Duo(ParallelEnv):
    """Agents a and b, each in a `Steps` of its own."""

    possible_agents = ("a", "b")

    def __init__(self, b=None, **options):
        self.envs = {"a": Steps(**options), "b": Steps(**options | (b or {}))}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def by_agent(self, results):
        return [dict(zip("ab", part, strict=True)) for part in zip(*results, strict=True)]

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return self.by_agent(env.reset() for env in self.envs.values())

    def step(self, actions):
        result = self.by_agent(env.step(actions[agent]) for agent, env in self.envs.items())
        self.agents = [] if result[2]["a"] else self.agents
        return result


class Scripted:
    """`answer(call, rows, obs, state, info)` gives what differs from no state, no extras and the action 0."""

    def __init__(self, answer, initial=None):
        self.answer, self.initial, self.calls = answer, initial, -1

    def get_initial_state(self, rows):
        return self.initial and self.initial(rows)

    def compute_actions(self, obs, state, *, explore=True, action_mask=None, info=None):
        self.calls += 1
        rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        extras = self.answer(call=self.calls, rows=rows, obs=obs, state=state, info=info)
        return extras.pop("actions", np.zeros(rows, int)), extras.pop("state", state), extras

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


def sampled(kind, policy=None, length=4, **options):
    """Two unrolls: of two envs, or of two agents."""
    with RolloutWorker(partial(kind, **options), policy, 2 if kind is Steps else 1, length, seed=0) as worker:
        batch = worker.sample()
    return batch if kind is Steps else batch["default_policy"]


BOTH = pytest.mark.parametrize("kind", [Steps, Duo])


@BOTH
@pytest.mark.parametrize(
    "values",
    [
        [0, 0.5, 0, 2.25],
        [False, 7, True, 0],
        [np.int8(1), 300, 0, 0],
        ["", "a", "long", "b"],
        [np.float16(1), 1e6, 0, 0],
    ],
)
def test_an_extra_widens_to_hold_a_later_value(kind, values):
    policy = Scripted(
        lambda call, rows, **_: {"x": {"deep": np.full(rows, values[call])}, "y": np.full(rows, values[call])}
    )
    batch = sampled(kind, policy)
    assert batch["x"]["deep"].tolist() == batch["y"].tolist() == values * 2


@BOTH
def test_a_float32_extra_stays_float32(kind):
    policy = Scripted(lambda call, rows, **_: {"x": np.full(rows, 0.1, "f8" if call else "f4")})
    assert sampled(kind, policy)["x"].dtype == np.float32


@BOTH
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (np.zeros((2, 3)), np.zeros((2, 1))),
        (np.zeros(2), 0.0),
        (np.zeros(2), np.array(["a", "b"])),
        (np.zeros(2), np.array([None, 1])),
        ({"a": np.zeros(2)}, {"b": np.zeros(2)}),
    ],
)
def test_an_extra_that_changes_its_form_is_named(kind, first, later):
    with pytest.raises(HeadraceError, match="'odd' must keep its"):
        sampled(kind, Scripted(lambda call, **_: {"odd": later if call else first}))


@BOTH
@pytest.mark.parametrize(
    "name", ["weights_version", "action_mask", "new_obs", "final_obs", "final_index", "initial_state"]
)
def test_an_extra_cannot_take_a_name_of_headraces(kind, name):
    with pytest.raises(HeadraceError, match=f"{name}.*Rename"):
        sampled(kind, Scripted(lambda rows, **_: {name: np.ones(rows, int)}))


@BOTH
def test_actions_follow_their_space_and_no_env_can_edit_them(kind):
    policy = Scripted(lambda call, rows, **_: {"actions": np.full(rows, 0.75 if call else 0)})
    actions = sampled(kind, policy, actions=spaces.Box(-1, 1, (1,)))["actions"]
    assert actions.dtype == np.float32 and actions[:4].tolist() == [[0], [0.75], [0.75], [0.75]]
    with pytest.raises(HeadraceError, match=r"actions holds float64 .* 0\.75, which would be cut"):
        sampled(kind, policy)


@BOTH
def test_an_edited_action_reaches_neither_a_connector_nor_the_policys_state(kind):
    def answer(rows, state, **_):
        actions = np.ones((rows, 1), int)
        return {"actions": actions, "state": actions, "last": state}

    actions = spaces.MultiDiscrete([2])
    policy = Scripted(answer, lambda rows: np.zeros((rows, 1), int))
    config = {"connectors": [PreviousActionAndReward(reward=False)]}
    for given in (policy, headrace.PolicySpec(lambda *_: Scripted(answer, policy.initial), config=config)):
        batch = sampled(kind, given, actions=actions)
        assert batch["last"][:4, 0].tolist() == [0, 1, 1, 1]
    assert batch["obs"][:4, 2].tolist() == [0, 1, 1, 1]


class Change(ObservationConnector):
    def initial_state(self, n):
        return np.zeros((n, 1), np.float32)

    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return obs - state, obs


@BOTH
def test_a_reused_observation_does_not_change_a_connectors_state(kind):
    held = np.zeros(1, np.float32)

    def see(t):  # One array, for all the envs even.
        held[:] = t * t
        return held

    batch = sampled(kind, headrace.PolicySpec(config={"connectors": [Change()]}), see=see)
    assert batch.next_obs()[:, 0].tolist() == [1, 3, 5, 7] * 2


def test_a_turn_based_env_that_reuses_its_array_keeps_each_agents_final_observation():
    class Shared(AECEnv):
        possible_agents = ("a", "b")
        observation_space, action_space = staticmethod(lambda agent: NUMBER), staticmethod(lambda agent: TWO)

        def reset(self, seed=None, options=None):
            self.agents, self.agent_selection, self.moves, self.held = ["a", "b"], "a", 0, np.zeros(1, np.float32)

        def last(self):
            self.held[:] = self.moves
            return self.held, 0.0, self.moves >= 2, False, None

        def step(self, action):
            self.moves += 1
            self.agents, self.agent_selection = self.agents[action is None :], "ab"[self.moves % 2]

    with RolloutWorker(Shared, rollout_fragment_length=1) as worker:
        assert worker.sample()["default_policy"].final_obs[:, 0].tolist() == [2, 3]


@BOTH
@pytest.mark.parametrize(
    ("observations", "value", "message"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "would be cut"),
        (spaces.Box(-9, 9, (1,), np.int8), [300], "would be cut"),
        (spaces.Box(0, 9, (3,)), 1.0, r"shape \(\)"),
        (NUMBER, None, "no array of numbers"),
        (spaces.Dict(a=NUMBER), {"b": [0]}, "needs the part 'a'"),
        (spaces.Tuple([TWO]), (0, 1), "2 parts, not 1"),
        (spaces.Text(3), 5, "must be text"),
    ],
)
def test_an_observation_that_its_space_cannot_hold_is_named(kind, observations, value, message):
    with pytest.raises(HeadraceError, match=f"obs.*{message}"):
        sampled(kind, see=lambda t: value, observations=observations)


@BOTH
@pytest.mark.parametrize("connectors", [[], [PreviousActionAndReward()]])
@pytest.mark.parametrize(
    ("reward", "message"),
    [(None, "NaN or None"), (np.nan, "NaN or None"), (np.ones(2), "vector reward"), ({"a": 1}, "must be one number")],
)
def test_a_reward_that_is_no_number_is_named(kind, connectors, reward, message):
    with pytest.raises(HeadraceError, match=message):
        sampled(kind, headrace.PolicySpec(MLPPolicy, config={"connectors": connectors}), pay=lambda t: reward)


@BOTH
def test_a_policy_that_asks_for_info_gets_each_envs_own_values(kind):
    notes = iter([0, 0.5, np.zeros(2), np.ones(3), {"a": "b"}, "wall", None, 1, 0, 0, 0, 0])
    policy = Scripted(lambda info, **_: {"note": np.array([str(note) for note in info["note"]])})
    batch = sampled(kind, policy, 3, tell=lambda t: {"note": next(notes)})
    assert batch["note"].tolist() == ["0.0", "[0. 0.]", "{'a': 'b'}", "0.5", "[1. 1. 1.]", "wall"]


@BOTH
@pytest.mark.parametrize(
    "info", [None, "text", {"final_obs": "mine", "final_info": 1}, {"_x": {"a": 1}, "x": 1, 5: ()}]
)
@pytest.mark.parametrize("policy", [None, Scripted(lambda **_: {})])
def test_no_info_breaks_a_run(kind, info, policy):
    assert sampled(kind, policy, tell=lambda t: info).next_obs()[:, 0].tolist() == [1, 2, 3, 4] * 2


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_ragged_info_does_not_break_a_wrapped_vector_env_of_the_users(vector):
    makers = [partial(Steps, tell=lambda t, note=note: {"note": note}) for note in (1, None, np.ones(2), {"a": 1})]
    with RolloutWorker(lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(vector(makers)), None, 4, 4) as worker:
        assert worker.sample()["obs"][:, 0].tolist() == [0, 1, 2, 3] * 4


@BOTH
def test_a_mask_that_the_observation_space_does_not_list_is_obeyed(kind):
    batch = sampled(kind, see=lambda t: {"x": [t], "action_mask": np.int8([0, 1])}, observations=spaces.Dict(x=NUMBER))
    assert batch["actions"].tolist() == [1] * 8


@BOTH
def test_one_env_object_is_refused_for_two_slots_or_two_workers(kind):
    env = kind()
    with pytest.raises(HeadraceError, match="same environment object twice"):
        RolloutWorker(lambda: gymnasium.Wrapper(env) if kind is Steps else env, num_envs=2)
    with headrace.sample_stream(lambda: env, num_workers=0) as stream:
        with pytest.raises(HeadraceError, match="same environment object twice"):
            stream.workers.local_worker().sample(num_episodes=1)
        assert stream.next_batch().count >= 500
    gc.disable()
    try:
        for _ in range(2):  # Once a worker is closed or forgotten, its env is free.
            worker = RolloutWorker(lambda: env)
            worker.cycle = worker
            del worker
    finally:
        gc.enable()


class Native(gymnasium.vector.VectorEnv):
    """Two envs, with episodes of 3 and 4 steps. It `declares` one mode, and `resets` in another."""

    num_envs, single_observation_space, single_action_space = 2, NUMBER, TWO

    def __init__(self, declares, resets, key=None, pay=1.0, heeds_mask=True):
        self.metadata = {"autoreset_mode": declares} if declares else {}
        self.resets, self.key, self.pay, self.heeds_mask = resets, key, pay, heeds_mask
        self.t = np.zeros((2, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        self.t[options["reset_mask"] if options and self.heeds_mask else ...] = 0
        return self.t, {}

    def step(self, actions):
        filler = (self.t[:, 0] >= [3, 4]) & (self.resets is NEXT_STEP)
        self.t += 1
        self.t[filler] = 0
        over, info = self.t[:, 0] >= [3, 4], {self.key: self.t.copy()}
        self.t[over & (self.resets is SAME_STEP)] = 0
        return self.t, [0 if skip else self.pay for skip in filler], over, np.zeros(2, bool), info


class WithoutOptions(Native):
    def reset(self, *, seed=None):
        return super().reset()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Native, None, NEXT_STEP), "names no autoreset mode.*NEXT_STEP.*SAME_STEP.*DISABLED"),
        (partial(Native, NEXT_STEP, SAME_STEP, "terminal_observation", 0), "declares.*has reset already"),
        (partial(Native, DISABLED, SAME_STEP, "final_obs"), "has reset already"),
        (partial(Native, NEXT_STEP, SAME_STEP), "gave a reward"),
        (partial(Native, NEXT_STEP, DISABLED, pay=0), "ended an episode.*DISABLED"),
        (
            partial(Native, SAME_STEP, SAME_STEP, "last_obs"),
            r"without its last observation in info\['final_obs",
        ),
        (partial(Native, DISABLED, DISABLED, heeds_mask=False), "only the flagged"),
        (partial(WithoutOptions, DISABLED, DISABLED), "must take options"),
        (partial(Native, "same", SAME_STEP), "must be a Gymnasium AutoresetMode"),
        (partial(Native, NEXT_STEP, NEXT_STEP, pay=None), "NaN or None"),
    ],
)
def test_a_vector_env_that_belies_its_mode_or_lacks_what_it_needs_gets_advice(env, message):
    with pytest.raises(HeadraceError, match=message):
        RolloutWorker(env).sample()
    with pytest.raises(AssertionError, match=message):
        check_env(env)


def test_check_env_notices_final_observations_that_are_the_next_episodes_first():
    with pytest.raises(AssertionError, match="declare NEXT_STEP"):
        check_env(partial(Native, SAME_STEP, NEXT_STEP, "final_obs"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_honest_vector_env_is_left_in_peace(mode):
    check_env(partial(Native, mode, mode, "final_obs"))
    batch = RolloutWorker(partial(Native, mode, mode, "final_obs")).sample()
    assert np.array_equal(batch["obs"][:, 0], batch["t"]) and set(batch.final_obs[:, 0]) == {3, 4}


def test_a_wrapper_may_shift_the_reward_of_a_resetting_step():
    def env():
        return gymnasium.wrappers.vector.TransformReward(gymnasium.make_vec("CartPole-v1", 2), lambda pay: pay - 3)

    assert set(RolloutWorker(env, seed=0).sample()["rewards"]) == {-2}


def test_text_in_an_async_envs_shared_memory_is_refused():
    makers = [partial(Steps, lambda t: "a" * t, observations=spaces.Text(4, min_length=0))]
    with pytest.raises(HeadraceError, match="shared_memory=False"):
        RolloutWorker(partial(AsyncVectorEnv, makers))
    with RolloutWorker(partial(AsyncVectorEnv, makers, shared_memory=False), rollout_fragment_length=3) as worker:
        assert worker.sample()["obs"].tolist() == ["", "a", "aa"]


@pytest.mark.parametrize(
    ("choose", "gets_it"),
    [
        (lambda agent, epsilon=None: epsilon, False),
        (lambda agent, steps=None: steps, False),
        (lambda agent, eps=None, episodes=None: eps or episodes, False),
        (lambda agent, anything: anything, True),
        (lambda agent, episode=None: episode, True),
        (lambda agent, *, eps_id: eps_id, True),
        (lambda agent, epsilon=None, eps_id=None: None if epsilon else eps_id, True),
    ],
)
def test_a_mapping_functions_default_gives_way_to_the_episode_only_under_its_exact_name(choose, gets_it):
    def mapping(*args, **kwargs):
        return "without" if choose(*args, **kwargs) is None else "with"

    mapping.__wrapped__ = choose
    with RolloutWorker(Duo, policies=["with", "without"], policy_mapping_fn=mapping) as worker:
        assert list(worker.sample()) == ["with" if gets_it else "without"]


MISFITS = pytest.mark.parametrize(
    ("side", "own", "other"),
    [
        ("actions", spaces.MultiDiscrete([5, 5]), spaces.MultiDiscrete([2, 2])),
        ("actions", TWO, spaces.Discrete(2, start=1)),
        ("actions", spaces.Dict(a=TWO), spaces.Dict(a=spaces.Discrete(3))),
        ("actions", spaces.Tuple([TWO]), spaces.Tuple([TWO, TWO])),
        ("actions", spaces.MultiBinary(1), NUMBER),
        ("observations", TWO, spaces.Discrete(5)),
        ("observations", spaces.Box(0, 9, (1,), np.uint8), NUMBER),
        ("observations", spaces.Dict(a=NUMBER), spaces.Dict(b=NUMBER)),
    ],
)


@MISFITS
def test_agents_whose_spaces_do_not_fit_cannot_share_a_policy(side, own, other):
    env = partial(Duo, {side: other}, see=lambda t: own.sample() if side == "observations" else [t], **{side: own})
    for policy in (None, Scripted(lambda **_: {})):
        with pytest.raises(HeadraceError, match=r"Agent 'b' .* spaces differ"):
            headrace.sample_stream(env, policy, num_workers=0)


def test_a_misfit_that_comes_only_in_a_later_episode_is_refused_too():
    def mapping(agent, eps_id):
        return "a" if eps_id % 2 else agent

    env = partial(Duo, {"actions": spaces.Discrete(5)})
    with pytest.raises(HeadraceError, match="Agent 'b' plays policy 'a'"):
        RolloutWorker(env, policies=["a", "b"], policy_mapping_fn=mapping).sample()


@BOTH
@MISFITS
def test_a_policy_instance_made_for_other_spaces_is_refused(kind, side, own, other):
    policy = RandomPolicy(*({"observations": NUMBER, "actions": TWO} | {side: own}).values())
    with pytest.raises(HeadraceError, match="the policy was made for"):
        headrace.sample_stream(partial(kind, **{side: other}), policy, num_workers=0)


@BOTH
def test_a_box_of_actions_may_have_other_bounds_unless_a_connector_relies_on_them(kind):
    narrow, wide = spaces.Box(-1, 1, (1,)), spaces.Box(-5, 5, (1,))
    assert sampled(kind, MLPPolicy(NUMBER, narrow), actions=wide).count == 8
    with pytest.raises(HeadraceError, match="the policy was made for"):
        sampled(kind, MLPPolicy(NUMBER, narrow, {"connectors": [RescaleActions()]}), actions=wide)


class Lengths(ObservationConnector):
    def build(self, observation_space, action_space):
        return NUMBER

    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return np.float32([[len(items)] for items in obs["bag"]]), state


@BOTH
@pytest.mark.parametrize("space", [spaces.Sequence(TWO), spaces.Graph(NUMBER, None), spaces.OneOf([TWO, NUMBER])])
def test_a_space_of_no_fixed_shape_is_refused_by_its_key(kind, space):
    for policy in (None, MLPPolicy):
        with pytest.raises(HeadraceError, match=r"\['bag'\]"):
            headrace.sample_stream(partial(kind, observations=spaces.Dict(bag=space)), policy, num_workers=0)
    with pytest.raises(HeadraceError, match=r"actions\[1\] is a"):
        RolloutWorker(partial(kind, actions=spaces.Tuple([TWO, space])))


@BOTH
def test_a_connector_may_turn_a_sequence_into_arrays(kind):
    policy = headrace.PolicySpec(MLPPolicy, config={"connectors": [Lengths()]})
    batch = sampled(
        kind, policy, 5, see=lambda t: {"bag": (1,) * t}, observations=spaces.Dict(bag=spaces.Sequence(TWO))
    )
    assert batch.next_obs()[:5, 0].tolist() == [1, 2, 3, 4, 1]


@pytest.mark.parametrize("name", ["MiniGrid-Empty-5x5-v0", "BabyAI-GoToLocal-v0"])
def test_minigrids_ids_work_as_they_are(name):
    with pytest.warns(UserWarning, match=r"leaves out the text in \['mission'\]"):
        stream = headrace.sample_stream(name, MLPPolicy, num_workers=0, num_envs_per_worker=2, seed=0)
    with stream:
        batch = stream.next_batch()
    assert batch["obs"]["image"].shape == (500, 7, 7, 3)
    last_words = {mission.split()[-1] for mission in batch.next_obs()["mission"]}
    assert last_words and last_words <= {"square", "ball", "box", "key"}


@pytest.mark.parametrize("env_stepping", ["lockstep", "threads"])
def test_a_worker_plays_minigrid_tasks_whose_missions_differ(env_stepping):
    def task():
        name = ["Empty-5x5", "LavaGapS5"][headrace.worker_context().env_index]
        return gymnasium.make(f"minigrid:MiniGrid-{name}-v0", max_steps=5)

    observations, actions = headrace.env_spaces("MiniGrid-Fetch-5x5-N2-v0")
    options = {"observation_space": observations, "action_space": actions, "env_stepping": env_stepping}
    with RolloutWorker(task, num_envs=2, **options) as worker:
        missions = set(worker.sample(num_episodes=2)["obs"]["mission"])
    assert missions == {"get to the green goal square", "avoid the lava and get to the green goal square"}


def test_central_inference_keeps_order_text_and_state_and_asks_for_no_info(ray_cluster):
    def answer(obs, state, rows, **_):
        order = np.full(rows, " ".join(obs))
        return {"order": order, "said": obs["say"], "sum": state["z"], "state": {k: x + 0.5 for k, x in state.items()}}

    class Deaf(Scripted):
        def compute_actions(self, obs, state, **options):
            return super().compute_actions(obs, state, **options)

    policy = Deaf(answer, lambda rows: {"z": np.zeros(rows, int), "a": np.zeros(rows, int)})
    observations = spaces.Dict([("x", NUMBER), ("say", spaces.Text(999, min_length=0))])

    def tell(t):
        info = {"rows": (row for row in ())}
        return info | {"self": info}

    env = partial(Duo, see=lambda t: {"say": "a" * 100 * t, "x": [t]}, tell=tell, observations=observations)
    with headrace.sample_stream(env, policy, num_workers=1, inference="central", train_batch_size=100) as stream:
        batch = stream.next_batch()["default_policy"]
    assert set(batch["order"]) == {"x say"} and list(batch["obs"]) == ["x", "say"]
    assert list(batch.initial_state) == ["z", "a"] and np.array_equal(batch["sum"], batch["t"] / 2)
    assert [len(said) for said in batch["said"]] == (100 * batch["t"]).tolist()


def test_local_inference_follows_the_space():
    observations = spaces.Dict([("z", NUMBER), ("a", TWO)])
    policy = Scripted(lambda obs, **_: {"actions": np.ones(1), "seen": np.array([str(obs)])})
    policy.observation_space, policy.action_space = observations, TWO
    ((action, _, extras),) = local_policy_inference(policy, 0, 0, {"a": 1.0, "z": 3})
    assert extras["seen"] == str({"z": np.float32([[3]]), "a": np.array([1])}) and action.dtype == np.int64
    with pytest.raises(HeadraceError, match=r"obs\['a'\] .* would be cut"):
        local_policy_inference(policy, 0, 0, {"a": 0.5, "z": 3})


class OldGym(Steps):
    def step(self, action):
        return super().step(action)[:4]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Steps, pay=lambda t: None if t == 4 else 0), "NaN or None"),
        (partial(Duo, {"see": lambda t: [np.nan]}), "b's obs holds NaN"),
        (partial(Steps, lambda t: {"x": t}, observations=spaces.Dict(x=TWO)), r"obs\['x'\] holds 2"),
        (partial(Steps, observations=spaces.Sequence(TWO)), "Sequence"),
        (partial(Steps, pay=lambda t: 1 / (t - 3)), "ZeroDivisionError"),
        (partial(lambda env: env, Steps()), "same environment object"),
        (OldGym, r"step\(\) must return"),
        (Steps(), "callable"),
    ],
)
def test_check_env_says_why_an_env_would_not_sample_rightly(env, message):
    with pytest.raises(AssertionError, match=message):
        check_env(env)


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1", Steps, partial(Duo, {"actions": NUMBER})])
def test_check_env_passes_a_good_env(env):
    assert check_env(env) is None
