"""Any space, autoreset mode and habit of an env gives the rows that a plain loop over one tidy env gives."""

import copy
import zlib
from collections import namedtuple
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

import headrace

Case = namedtuple("Case", "observations actions lengths masked habits")

SIZES, STARTS = st.integers(2, 4), st.integers(-2, 2)
FLAT_ACTIONS = st.one_of(
    st.builds(lambda n, start: spaces.Discrete(n, start=start), SIZES, STARTS),
    st.builds(lambda n, start: spaces.MultiDiscrete([n, 3], start=[start, 1]), SIZES, STARTS),
    st.builds(spaces.MultiBinary, SIZES),
    st.builds(lambda n: spaces.Box(-1, 1, (n - 1,)), SIZES),
)
NUMBERS = FLAT_ACTIONS | st.sampled_from([spaces.Box(0, 9, (2, 2), np.uint8), spaces.Box(-1, 1, (), np.float64)])


def nests(leaves):
    def both(inner):
        pairs = st.builds(zip, st.permutations("zam"), st.lists(inner, min_size=2, max_size=3))
        return pairs.map(list).map(spaces.Dict) | st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, both, max_leaves=4)


TEXTS = st.sampled_from([spaces.Text(6), spaces.Text(300, charset="aé")])
CASES = st.builds(
    Case,
    nests(NUMBERS) | st.builds(lambda rest, text: spaces.Dict([("say", text), ("rest", rest)]), nests(NUMBERS), TEXTS),
    FLAT_ACTIONS | nests(FLAT_ACTIONS),
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.booleans(),
    st.sets(st.sampled_from(["reuses arrays", "edits actions", "loose dtypes", "reorders keys", "ragged info"])),
)
KINDS = st.sampled_from(
    [("copies", None), ("pettingzoo", None), *((kind, mode) for kind in ("sync", "own") for mode in AutoresetMode)]
)


def apply(function, value, *others):
    if isinstance(value, dict):
        return {key: apply(function, item, *(other[key] for other in others)) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(apply(function, *items) for items in zip(value, *others, strict=True))
    return function(value, *others)


def told(value):
    """All of a value as text: the order of its keys and its dtypes too."""
    return repr(apply(lambda x: str(x) if isinstance(x, str) else (x.dtype.str, x.tolist()), value))


def digest(value):
    return zlib.crc32(told(value).encode())


def row_of(value, row):
    return apply(lambda leaf: leaf[row], value)


def parts_of(space):
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def is_nest(space):
    return isinstance(space, spaces.Dict | spaces.Tuple)


def counts_of(space):
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.n
    return [space.n] if isinstance(space, spaces.Discrete) else list(space.nvec)


def mask_for(space, luck):
    """As `space.sample` takes it."""
    if is_nest(space):
        parts = {key: mask_for(part, luck // 2) for key, part in parts_of(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.MultiBinary):
        return np.int8((luck + np.arange(space.n)) % 3)
    masks = tuple(np.int8(np.arange(n) != luck % n) for n in counts_of(space))
    return masks[0] if isinstance(space, spaces.Discrete) else masks


class Tidy(gymnasium.Env):
    """All that it gives follows from its name, its episode, and the actions so far."""

    def __init__(self, case, names):
        self.observation_space, self.action_space = copy.deepcopy(case.observations), case.actions
        self.case, self.names, self.name, self.episode = case, names, None, -1

    def look(self, action=()):
        self.luck = zlib.crc32(f"{self.luck} {told(action)}".encode())
        self.observation_space.seed(self.luck)
        mask = mask_for(self.action_space, self.luck) if self.case.masked else None
        info = {} if mask is None else {"action_mask": mask}
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        if self.name is None:
            self.name = seed
            self.names.append(seed)
        self.episode, self.t = self.episode + 1, 0
        self.luck = f"{self.name} {self.episode}"
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        obs, info = self.look(in_order(self.action_space, action))
        self.t += 1
        over = self.t == self.case.lengths[self.episode % len(self.case.lengths)]
        return obs, self.luck % 8 / 4, over and self.luck % 2 == 0, over and self.luck % 2 == 1, info


def in_order(space, action, clip=False):
    if not is_nest(space):
        return np.clip(action, -1, 1) if clip and isinstance(space, spaces.Box) else action
    parts = {key: in_order(part, action[key], clip) for key, part in parts_of(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


class Untidy(Tidy):
    held = None

    def spoiled(self, obs, info):
        habits = self.case.habits
        if "loose dtypes" in habits and (self.luck % 2 or "reuses arrays" in habits):
            obs = apply(lambda x: x if isinstance(x, str) else np.array(x, np.float64), obs)
        if "reuses arrays" in habits:
            self.held = obs = obs if self.held is None else apply(written_into, obs, self.held)
        if "reorders keys" in habits and isinstance(obs, dict):
            obs = dict(sorted(obs.items(), reverse=self.luck % 2))
        if "ragged info" in habits:
            info["note"] = [0, 0.5, None, "wall", np.zeros(self.t), {"deep": self.t}, info, 2**80][self.luck % 8]
        return obs, info

    def reset(self, **options):
        return self.spoiled(*super().reset(**options))

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if "edits actions" in self.case.habits:
            apply(lambda x: x.fill(1) if isinstance(x, np.ndarray) else None, action)
        if "loose dtypes" in self.case.habits:
            reward, terminated = np.array([reward]) if reward % 1 else int(reward), int(terminated)
        obs, info = self.spoiled(obs, info)
        return obs, reward, terminated, truncated, info


def written_into(new, old):
    if not isinstance(old, np.ndarray):
        return new
    old[...] = new
    return old


def stacked(rows):
    return apply(lambda *leaves: np.array(leaves), *rows)


class OwnVector(gymnasium.vector.VectorEnv):
    """As people write them: it passes its envs' dtypes on, and writes each step into the arrays of the last."""

    def __init__(self, makers, autoreset_mode):
        self.envs, self.num_envs = [make() for make in makers], len(makers)
        self.metadata = {"autoreset_mode": autoreset_mode}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.seen = [None] * self.num_envs
        self.rewards, self.ends = np.zeros((self.num_envs, 1)), np.zeros((2, self.num_envs), int)

    def gathered(self):
        obs, infos = zip(*self.seen, strict=True)
        info = {"notes": [info.get("note") for info in infos]}
        if "action_mask" in infos[0]:
            info["action_mask"] = np.fromiter((info["action_mask"] for info in infos), object)
        return stacked(obs), info

    def reset(self, *, seed=None, options=None):
        for index in np.flatnonzero(options["reset_mask"]) if options else range(self.num_envs):
            self.seen[index] = self.envs[index].reset(seed=None if seed is None else seed + index)
            self.rewards[index], self.ends[:, index] = 0, 0
        return self.gathered()

    def step(self, actions):
        mode, finals = self.metadata["autoreset_mode"], [None] * self.num_envs
        for index, env in enumerate(self.envs):
            if mode is AutoresetMode.NEXT_STEP and self.ends[:, index].any():
                self.seen[index], self.rewards[index], self.ends[:, index] = env.reset(), 0, 0
                continue
            obs, self.rewards[index], *self.ends[:, index], info = env.step(row_of(actions, index))
            self.seen[index] = obs, info
            if mode is AutoresetMode.SAME_STEP and self.ends[:, index].any():
                finals[index], self.seen[index] = copy.deepcopy(obs), env.reset()
        obs, info = self.gathered()
        return obs, self.rewards, *self.ends, info | {"final_obs": finals}


class Solo(ParallelEnv):
    possible_agents = ("solo",)

    def __init__(self, make):
        self.env = make()

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return [{"solo": part} for part in self.env.reset(seed=seed)]

    def step(self, actions):
        result = self.env.step(actions["solo"])
        self.agents = [] if result[2] or result[3] else self.agents
        return [{"solo": part} for part in result]


class Witness:
    """Acts as `inner` does. It notes what it saw, and keeps as its state a sum that starts as an integer."""

    def __init__(self, inner):
        self.inner = inner

    def seed(self, seed):
        self.inner.seed(seed)

    def get_initial_state(self, rows):
        return np.zeros(rows, int)

    def compute_actions(self, obs, state, **options):
        actions, _, extras = self.inner.compute_actions(obs, (), **options)
        seen = np.array([digest(row_of(obs, row)) for row in range(len(state))])
        return apply(lambda x: x.astype(np.float64), actions), state + 0.25, extras | {"seen": seen}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


def plain_logp(space, logits, mask, action):
    """Without `logits`, that of a uniform draw."""
    if is_nest(space):
        return sum(plain_logp(part, None, mask and mask[key], action[key]) for key, part in parts_of(space))
    if isinstance(space, spaces.Box):
        return -np.log(2) * action.size if logits is None else np.sum(-((action - logits) ** 2 + np.log(2 * np.pi)) / 2)
    counts = counts_of(space)
    if mask is not None:
        mask = np.ravel([[x != 1, x != 0] for x in mask]) if isinstance(space, spaces.MultiBinary) else np.hstack(mask)
    odds = np.exp(np.zeros(sum(counts)) if logits is None else logits) * (1 if mask is None else mask)
    chosen = np.ravel(action - getattr(space, "start", 0))
    return sum(np.log(x[k] / x.sum()) for x, k in zip(np.split(odds, np.cumsum(counts)[:-1]), chosen, strict=True))


@pytest.mark.filterwarnings("ignore:Flattening leaves out", "ignore:The vector env declares")
@settings(max_examples=120)
@given(CASES, KINDS, st.integers(1, 3), st.integers(1, 5))
def test_every_row_and_log_probability_is_that_of_a_plain_loop_over_one_env(case, kind, num_envs, length):
    names, (kind, mode) = [], kind
    make = partial(Untidy, case, names)
    vector = partial(SyncVectorEnv if kind == "sync" else OwnVector, [make] * num_envs, autoreset_mode=mode)
    env = {"copies": make, "pettingzoo": partial(Solo, make)}.get(kind, vector)
    if is_nest(case.actions):
        inner, weights = headrace.RandomPolicy(case.observations, case.actions, {"seed": 0}), None
    else:
        inner = headrace.MLPPolicy(case.observations, case.actions, {"hidden_sizes": (), "seed": 0})
        weights = inner.get_weights()
        weights["w0"] *= 50
        inner.set_weights(weights)
    options = {"rollout_fragment_length": length, "train_batch_size": 6, "num_envs_per_worker": num_envs}
    replay = {"replay_proportion": 0.5, "replay_buffer_num_slots": 20}
    with headrace.sample_stream(env, Witness(inner), num_workers=0, seed=0, **options, **replay) as stream:
        batches = [stream.next_batch() for _ in range(6)]

    rows = {}
    for batch in batches:
        batch = batch["default_policy"] if kind == "pettingzoo" else batch
        columns = {name: batch[name] for name in batch if name not in ("replayed", "weights_version")}
        columns |= {"next_obs": batch.next_obs(), "state": batch.initial_state.repeat(length)}
        for index in range(batch.count):
            row = row_of(columns, index)
            row["state"] = row["state"] if index % length == 0 else row["t"] / 4
            earlier = rows.setdefault((row["eps_id"], row["t"]), row)
            assert (earlier is not row) == batch["replayed"][index] and told(earlier) == told(row)

    first_id = min(rows)[0] - min(rows)[0] % 2**34
    for index, name in enumerate(names):
        tidy, eps_id = Tidy(case, []), first_id + index
        obs, info = tidy.reset(seed=name)
        while (row := rows.pop((eps_id, tidy.t), None)) is not None:
            assert told(row["obs"]) == told(obs) and row["seen"] == digest(obs) and row["state"] == tidy.t / 4
            assert told(apply(np.zeros_like, row["actions"])) == told(apply(np.zeros_like, case.actions.sample()))
            mask, logits = info.get("action_mask"), None
            assert ("action_mask" in row) == (mask is not None)
            if weights:
                has_text = isinstance(obs, dict) and "say" in obs
                numbers = (case.observations["rest"], obs["rest"]) if has_text else (case.observations, obs)
                logits = spaces.flatten(*numbers) @ weights["w0"]
            logp = plain_logp(case.actions, logits, mask, row["actions"])
            assert row["action_logp"] == pytest.approx(logp, abs=1e-4)
            obs, reward, terminated, truncated, info = tidy.step(in_order(case.actions, row["actions"], clip=True))
            assert (row["rewards"], row["terminateds"], row["truncateds"]) == (reward, terminated, truncated)
            assert told(row["next_obs"]) == told(obs)
            if terminated or truncated:
                (obs, info), eps_id = tidy.reset(), eps_id + num_envs
    assert not rows
