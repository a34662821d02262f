"""ReplayBuffer against a slow model: a list of whole episodes, and a list of the steps that it should hold."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import ReplayBuffer, SampleBatch
from headrace.core import nest
from tests.support import assert_same

GAMMA = 0.5


@dataclass(frozen=True)
class Step:
    env: int
    episode: int
    t: int
    terminated: bool
    truncated: bool
    index: int
    """Among its env's steps."""

    @property
    def ends(self):
        return self.terminated or self.truncated

    @property
    def reward(self):
        return float(self.episode * 7 % 5 + self.t)


def vector(episode, t):
    return np.array([episode, t], np.float32)


def stack(episode, t):
    frames = [np.arange(256, dtype=np.int32) // 64 * (100 * episode + max(t - age, 0)) for age in (2, 1, 0)]
    return np.reshape(frames, (3, 16, 16))


def nested(episode, t):
    pixels = np.moveaxis(stack(episode, t), 0, -1)
    return {"z": (vector(episode, t), np.array("é" * t)), "pixels": pixels, "nan": np.float64("nan")}


def mask(t):
    return np.array([t % 2 == 0, t % 3 == 0, False])


MASKS = st.sampled_from([None, "given", "only if truncated"])


def as_batch(unrolls, observe, flat, masks):
    """Unrolls of one length as a train batch, or their rows interleaved as a recording."""
    steps = [step for group in (zip(*unrolls, strict=True) if flat else unrolls) for step in group]
    columns = {
        "obs": nest.stack([observe(step.episode, step.t) for step in steps]),
        "actions": np.array([[step.env, step.index] for step in steps]),
        "rewards": np.array([step.reward for step in steps], np.float32),
        "terminateds": np.array([step.terminated for step in steps]),
        "truncateds": np.array([step.truncated for step in steps]),
        "eps_id": np.array([step.episode for step in steps]),
        "t": np.array([step.t for step in steps]),
    } | ({"action_mask": np.array([mask(step.t) for step in steps])} if masks else {})
    if gives_new_masks(steps, masks):
        columns["new_action_mask"] = np.array([mask(step.t + 1) for step in steps])
    new_obs = nest.stack([observe(step.episode, step.t + 1) for step in steps])
    if flat:
        return steps, SampleBatch(columns | {"new_obs": new_obs})
    length = len(unrolls[0])
    return steps, SampleBatch(
        columns,
        unroll_length=length,
        bootstrap_obs=nest.take(new_obs, slice(length - 1, None, length)),
        final_obs=nest.take(new_obs, np.array([step.ends for step in steps])),
        initial_state={"h": np.array([[unroll[0].env, unroll[0].index] for unroll in unrolls])},
    )


def gives_new_masks(steps, masks):
    return masks == "given" or bool(masks and any(step.truncated for step in steps))


@st.composite
def deliveries(draw, shuffled):
    """Batches of unrolls from a few envs. Some unrolls are dropped, and every env stops where it happens to be."""
    length, unrolls, episode = draw(st.integers(1, 5)), [], 0
    for env in range(draw(st.integers(1, 3))):
        steps = []
        for size, terminates in draw(st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=2, max_size=4)):
            episode += 1
            for t in range(size):
                last = t == size - 1
                steps.append(Step(env, episode, t, last and terminates, last and not terminates, len(steps)))
        unrolls += [steps[start : start + length] for start in range(0, len(steps) - length + 1, length)]
    unrolls = [unroll for unroll in sorted(unrolls, key=lambda unroll: unroll[0].index) if draw(st.integers(0, 5))]
    unrolls, size = draw(st.permutations(unrolls)) if shuffled else unrolls, draw(st.integers(1, 4))
    return [unrolls[start : start + size] for start in range(0, len(unrolls), size)]


class Model:
    def __init__(self, capacity, masks):
        self.capacity, self.kept, self.others, self.seen = capacity, [], [], []
        self.masks, self.came_with_new_mask = masks, set()

    def add(self, steps, keep):
        (self.kept if keep else self.others).extend(steps)
        self.others = self.others[max(len(self.others) + len(self.kept) - self.capacity, 0) :]
        self.seen += steps
        if gives_new_masks(steps, self.masks):
            for place, step in enumerate(steps):
                next_t = next((later.t for later in steps[place + 1 :] if later.episode == step.episode), None)
                if next_t != step.t + 1:
                    self.came_with_new_mask.add(step)

    def knows_new_mask(self, step):
        return step in self.came_with_new_mask or len(self.window(step, 2)) == 2

    def usable(self, steps):
        """Those before the first whose target needs an unknown mask."""
        return list(takewhile(lambda step: not self.masks or step.terminated or self.knows_new_mask(step), steps))

    def new_mask(self, step):
        assert step.terminated or self.knows_new_mask(step)
        return mask(step.t + 1) if self.knows_new_mask(step) else True

    @property
    def held(self):
        return {(step.env, step.index): step for step in self.kept + self.others}

    def window(self, step, size, unroll_length=None):
        """With `unroll_length` it goes on across an episode's end, inside an unroll."""
        held, steps = self.held, [step]
        while len(steps) < size and (following := held.get((step.env, step.index + len(steps)))):
            if steps[-1].ends and not (unroll_length and following.index % unroll_length):
                break
            steps.append(following)
        return steps

    def may_go_on(self, steps, size):
        last = steps[-1]
        wants_more = len(steps) < size or self.usable(steps) != steps
        return wants_more and not last.ends and all(s.t <= last.t for s in self.seen if s.episode == last.episode)

    def lead_up(self, step, burn_in, unroll_length):
        """The steps of the burn-in before this one."""
        held, steps = self.held, [step]
        while len(steps) <= burn_in and (earlier := held.get((step.env, steps[0].index - 1))):
            if earlier.ends and not steps[0].index % unroll_length:
                break
            steps.insert(0, earlier)
        return steps[:-1]

    def is_whole(self, steps, size):
        return self.usable(steps) == steps and (len(steps) == size or steps[-1].ends)


def draw_all(buffer):
    """Each drawable step or sequence once: the draw, and the place of each in it."""
    if not buffer.num_drawable:
        return None, []
    drawn = buffer.sample(20 * buffer.num_drawable)
    places = np.unique(drawn["replay_key"][:: drawn.unroll_length or 1], return_index=True)[1]
    assert len(places) == buffer.num_drawable
    return drawn, places


def check_steps(buffer, model, n_step, observe, masks):
    drawn, places = draw_all(buffer)
    found = []
    for place in places:
        row = nest.take(dict(drawn), place)
        found.append(step := model.held[tuple(row["actions"])])
        window = model.usable(model.window(step, n_step))
        last = window[-1]
        assert row["rewards"] == sum(GAMMA**k * s.reward for k, s in enumerate(window))
        assert row["discounts"] == (0 if last.terminated else GAMMA ** len(window))
        assert (row["terminateds"], row["truncateds"]) == (last.terminated, last.truncated)
        assert (row["eps_id"], row["t"]) == (step.episode, step.t)
        np.testing.assert_equal(row["obs"], observe(step.episode, step.t))
        np.testing.assert_equal(row["new_obs"], observe(step.episode, last.t + 1))
        if masks:
            assert (row["new_action_mask"] == model.new_mask(last)).all()
    assert len(set(found)) == len(found)
    return set(found)


OBSERVE = st.sampled_from([vector, vector, stack, nested])


@settings(max_examples=80)
@given(deliveries(shuffled=False), st.integers(1, 5), OBSERVE, st.booleans(), MASKS)
def test_a_step_is_drawn_exactly_when_no_more_of_its_window_can_come(batches, n_step, observe, flat, masks):
    buffer, model = ReplayBuffer(1000, n_step=n_step, gamma=GAMMA, seed=0), Model(1000, masks)
    for unrolls in batches:
        steps, batch = as_batch(unrolls, observe, flat, masks)
        buffer.add(batch)
        model.add(steps, keep=False)
        ready = {step for step in model.others if not model.may_go_on(model.window(step, n_step), n_step)}
        ready = {step for step in ready if model.usable([step])}
        assert buffer.num_drawable == len(ready) and len(buffer) == len(model.others)
    if batches:
        assert check_steps(buffer, model, n_step, observe, masks) == ready


@settings(max_examples=100)
@given(st.data(), st.integers(1, 5), st.integers(5, 40), OBSERVE, MASKS)
def test_returns_are_exact_in_any_order_of_arrival_under_eviction_and_across_a_save(
    tmp_path_factory, data, n_step, capacity, observe, masks
):
    buffer, model = ReplayBuffer(capacity, n_step=n_step, gamma=GAMMA, seed=0), Model(capacity, masks)
    for unrolls in data.draw(deliveries(shuffled=data.draw(st.booleans()))):
        steps, batch = as_batch(unrolls, observe, data.draw(st.booleans()), masks)
        keep = len(model.kept) + len(steps) < capacity and data.draw(st.integers(0, 4)) == 4
        buffer.add(batch, keep=keep)
        model.add(steps, keep)
        if (choice := data.draw(st.integers(0, 9))) == 9:
            buffer.save(path := tmp_path_factory.getbasetemp() / "model.zip")
            buffer = ReplayBuffer.load(path)
        elif choice == 8:
            check_steps(buffer, model, n_step, observe, masks)
    assert len(buffer) == len(model.held)
    whole = {step for step in model.held.values() if model.is_whole(model.window(step, n_step), n_step)}
    assert check_steps(buffer, model, n_step, observe, masks) >= whole


@given(st.data(), st.integers(0, 3), st.integers(0, 7), st.sampled_from([15, 25, 1000]), OBSERVE, MASKS)
def test_a_sequence_is_consecutive_steps_from_a_stored_state(data, more, burn_in, capacity, observe, masks):
    batches = data.draw(deliveries(shuffled=data.draw(st.booleans())))
    unroll_length = len(batches[0][0]) if batches else 1
    length = unroll_length + more
    buffer = ReplayBuffer(capacity, sequence_length=length, burn_in=burn_in, gamma=GAMMA, seed=0)
    model, size = Model(capacity, masks), burn_in + length
    for unrolls in batches:
        steps, batch = as_batch(unrolls, observe, False, masks)
        buffer.add(batch)
        model.add(steps, keep=False)
    drawn, places = draw_all(buffer)
    view, successors, found = drawn and drawn.unrolls(), drawn and drawn.next_obs(), set()
    for place in places:
        found.add(chosen := model.held[tuple(view["actions"][place, burn_in])])
        lead_up = model.lead_up(chosen, burn_in, unroll_length)
        steps = lead_up + model.usable(model.window(chosen, length, unroll_length))
        before = burn_in - len(lead_up)
        after = size - before - len(steps)
        assert view["initial_state"]["h"][place].tolist() == [steps[0].env, steps[0].index]
        assert steps[0].t == 0 or not before
        assert view["actions"][place, before : size - after].tolist() == [[s.env, s.index] for s in steps]
        for name, real, filling in [
            ("valid", [True] * len(steps), False),
            ("rewards", [s.reward for s in steps], 0),
            ("eps_id", [s.episode for s in steps], -1),
            ("discounts", [GAMMA * (not s.terminated) for s in steps], 0),
        ]:
            assert view[name][place].tolist() == [filling] * before + real + [filling] * after
        ends = [row == before - 1 for row in range(before)] + [s.terminated for s in steps] + [False] * after
        assert view["terminateds"][place].tolist() == ends
        for row, step in enumerate(steps, place * size + before):
            np.testing.assert_equal(nest.take(drawn["obs"], row), observe(step.episode, step.t))
            np.testing.assert_equal(nest.take(successors, row), observe(step.episode, step.t + 1))
            if masks:
                assert (drawn["new_action_mask"][row] == model.new_mask(step)).all()
    for step in model.held.values():
        if model.is_whole(model.window(step, length, unroll_length), length):
            lead_up = model.lead_up(step, burn_in, unroll_length)
            first = [*lead_up, step][0]
            opens = first.t == 0 and len(lead_up) % length == 0
            assert (step in found) == (first.index % unroll_length == 0 and (len(lead_up) == burn_in or opens))


@given(deliveries(shuffled=True), st.integers(2, 4), st.randoms(use_true_random=False))
def test_steps_that_come_twice_are_held_twice_and_spoil_no_return(batches, n_step, random):
    buffer, rewards = ReplayBuffer(1000, n_step=n_step, gamma=GAMMA, seed=0), defaultdict(dict)
    batches = random.sample(batches * 2, 2 * len(batches))
    for unrolls in batches:
        steps, batch = as_batch(unrolls, vector, False, False)
        buffer.add(batch)
        for step in steps:
            rewards[step.episode][step.t] = step.reward
    assert len(buffer) == 2 * sum(map(len, rewards.values()))
    drawn, places = draw_all(buffer)
    for place in places:
        (episode, t), (same, stop) = drawn["obs"][place].astype(int), drawn["new_obs"][place].astype(int)
        assert episode == same and t < stop <= t + n_step
        assert drawn["rewards"][place] == sum(GAMMA**k * rewards[episode][t + k] for k in range(stop - t))


@pytest.mark.parametrize("options", [{"n_step": 3}, {"sequence_length": 5, "burn_in": 1}])
@settings(max_examples=20)
@given(batches=deliveries(shuffled=True), cut=st.integers(0, 6))
def test_a_loaded_buffer_goes_on_exactly_as_the_saved_one(tmp_path_factory, options, batches, cut):
    def feed(buffer, batches):
        draws = []
        for unrolls in batches:
            buffer.add(as_batch(unrolls, nested, False, "given")[1])
            if buffer.num_drawable:
                draws.append((drawn := buffer.sample(5)).parts)
                buffer.update_priorities(drawn["replay_key"], drawn["rewards"] + 0.5)
        return draws

    buffer = ReplayBuffer(20, alpha=0.7, seed=3, **options)
    feed(buffer, batches[:cut])
    buffer.save(path := tmp_path_factory.getbasetemp() / "twin.zip")
    twin = ReplayBuffer.load(path)
    assert_same(feed(twin, batches[cut:]), feed(buffer, batches[cut:]))
    assert (twin.nbytes, len(twin), repr(twin)) == (buffer.nbytes, len(buffer), repr(buffer))
