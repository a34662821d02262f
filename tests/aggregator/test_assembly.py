"""Batch assembly and replay mixing, without Ray."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace import HeadraceError, SampleBatch
from headrace.aggregator.assembly import Assembler, decode, make_mixer
from headrace.aggregator.config import AggregatorConfig as Options
from headrace.aggregator.serving.packing import Packer
from headrace.core import wire
from headrace.core.episodes import Episodes
from headrace.core.fragment import Fragment, fresh_steps
from headrace.core.interfaces import FleetSpec
from headrace.core.report import Report
from headrace.replay.admission import Receipt
from tests.support import fresh


class Rig:
    def __init__(self, length, size, proportion=0.0, slots=100):
        options = Options(2, proportion, slots, size, length, seed=0)
        self.dropped, self.sent = [], 0
        self.assembler = Assembler(size, make_mixer(options), self.dropped.append)
        self.packer = Packer("w", length)

    def send(self, rows, version=0):
        self.assembler.add(self.packer.pack(SampleBatch({"n": self.sent + np.arange(rows)}), version))
        self.sent += rows

    def batches(self, oldest=0):
        return [decode(plan.selections) for plan in iter(lambda: self.assembler.plan(oldest), None)]


@given(st.integers(1, 7), st.integers(1, 40), st.floats(0.05, 5), st.lists(st.integers(1, 5), min_size=30, max_size=60))
def test_batches_have_one_shape_the_right_share_and_every_fresh_row_once(length, size, proportion, fragments):
    rig, batches = Rig(length, size, proportion), []
    for unrolls in fragments:
        rig.send(unrolls * length)
        batches += rig.batches()
    assume(batches)
    rows = -(-size // length) * length
    assert {(batch.count, batch.unroll_length) for batch in batches} == {(rows, length)}
    assert fresh(batches, "n").tolist() == list(range(rig.sent - rig.assembler.fresh_steps))
    replayed = np.array([batch["replayed"].sum() for batch in batches])
    assert not replayed[0]
    warm = replayed[replayed.cumsum() > 0][1:]
    assert (abs(warm - rows * proportion / (1 + proportion)) <= length + 1e-6).all()
    numbers, flags = (np.concatenate([batch[name] for batch in batches]) for name in ("n", "replayed"))
    assert (numbers[flags] < (~flags).cumsum()[flags]).all(), "a step was replayed before it was fresh"


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), max_size=30), st.sampled_from([0, 0.5, 2]))
def test_plans_put_back_are_judged_again_and_nothing_is_lost(fragments, proportion):
    rig, versions = Rig(2, 6, proportion), []
    for unrolls, version in fragments:
        rig.send(2 * unrolls, version)
        versions += [version] * 2 * unrolls
    rig.assembler.put_back(list(iter(rig.assembler.plan, None)))
    batches = rig.batches(oldest=3)
    young = [n for n, version in enumerate(versions) if version >= 3]
    delivered = fresh(batches, "n").tolist() if batches else []
    assert delivered == young[: len(young) - rig.assembler.fresh_steps]
    assert fresh_steps(rig.dropped) == len(versions) - len(young)
    assert all(batch.count == 6 for batch in batches)


@given(st.integers(1, 600), st.integers(1, 70), st.integers(0, 12))
def test_every_accepted_setting_really_replays(size, length, slots):
    try:
        Options(2, 1.0, slots, size, length).check_fleet(FleetSpec(1, length))
    except ValueError:
        assert slots * length <= -(-size // length) * length
        return
    rig = Rig(length, size, 1.0, slots)
    for _ in range(40):
        rig.send(length)
    assert rig.batches()[-1]["replayed"].any() or size <= length


@pytest.mark.parametrize(("size", "length", "slots", "enough"), [(120, 50, 3, 4), (500, 60, 9, 10)])
def test_a_ring_that_could_never_start_is_refused_with_the_remedy(size, length, slots, enough):
    with pytest.raises(ValueError, match=f"replay_buffer_num_slots={slots} .* Raise it to {enough}"):
        Options(2, 1.0, slots, size, length).check_fleet(FleetSpec(1, length))
    Options(2, 1.0, enough, size, length).check_fleet(FleetSpec(1, length))


def test_a_ring_of_unexpectedly_small_fragments_replays_once_it_is_full():
    rig = Rig(50, 100, 1.0, slots=3)
    for _ in range(60):
        rig.send(7)
    assert rig.batches()[-1]["replayed"].any()


def test_a_fragment_that_cannot_be_cut_stays_whole_in_a_flat_batch():
    rig = Rig(10, 25)
    for rows in (7, 20, 13, 13):
        rig.send(rows)
    batches = rig.batches()
    assert [(batch.count, batch.unroll_length) for batch in batches] == [(27, None), (26, None)]
    assert fresh(batches, "n").tolist() == list(range(53))
    with pytest.raises(HeadraceError, match="flat"):
        batches[0].time_major()


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_users_episodes_are_added_up_across_fragments(compressed, with_ids):
    packer, ends, episodes = Packer("w", 4), np.isin(np.arange(24), [2, 3, 16]), []
    for rows in np.arange(24).reshape(3, 8):
        columns = {"rewards": rows * 1.0, "terminateds": ends[rows]}
        batch = SampleBatch(columns | ({"eps_id": (ends.cumsum() - ends)[rows]} if with_ids else {}))
        episodes += [s.episodes() for s in packer.pack(batch.compress() if compressed else batch, 0).selections]
    assert Episodes.concatenate(episodes).table[["unroll", "return", "length"]].tolist() == [
        (0, 3, 3),
        (0, 3, 1),
        (0, 130, 13),
    ]


@given(st.integers(1, 5), st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_the_episodes_of_interleaved_envs_are_those_of_a_plain_loop(num_envs, length, with_ids, seed):
    random, packer = np.random.default_rng(seed), Packer("w", length)
    ids, totals = list(range(num_envs)), [(0, 0)] * num_envs
    for _ in range(6):
        rows, expected = [], []
        for env in range(num_envs):
            for _ in range(length):
                reward, ends = int(random.integers(9)), bool(random.random() < 0.2)
                rows.append((reward, ends, ids[env]))
                totals[env] = totals[env][0] + reward, totals[env][1] + 1
                if ends:
                    expected.append((env, *totals[env]))
                    ids[env], totals[env] = ids[env] + num_envs, (0, 0)
        columns = dict(zip(["rewards", "truncateds", "eps_id"][: 2 + with_ids], np.transpose(rows), strict=False))
        (selection,) = packer.pack(SampleBatch(columns, unroll_length=length), 0).selections
        assert selection.episodes().table[["unroll", "return", "length"]].tolist() == expected


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), min_size=20, max_size=40), st.booleans())
def test_under_a_lag_bound_the_ring_gets_exactly_the_unrolls_that_were_delivered(fragments, through_a_tree):
    mixer = make_mixer(Options(2, 0.001, 1000, 6, 2, max_policy_lag=1))
    packer, sent, delivered = Packer("w", 2), 0, []
    near = Assembler(6, mixer, lambda selection: mixer.admission.settle(Receipt.of(selection, False)))
    root = Assembler(4, None, near._on_drop) if through_a_tree else near
    for unrolls, version in fragments:
        near.add(packer.pack(SampleBatch({"n": sent + np.arange(2 * unrolls)}), version))
        sent += 2 * unrolls
        for plan in iter(near.plan, None) if through_a_tree else ():
            root.add(wire.loads(wire.dumps(Report([Fragment.copied_from(plan.selections)]))).fragments[0])
        root.put_back(list(iter(root.plan, None)))
        for plan in iter(lambda: root.plan(2), None):
            delivered += fresh([decode(plan.selections)], "n").tolist()
            for selection in plan.selections:
                if not selection.replayed:
                    mixer.admission.settle(Receipt.of(selection, True))
    held = [n for fragment in mixer.ring.state().fragments for n in decode(fragment.selections)["n"].tolist()]
    assert held == delivered[: len(held)]
    assert len(delivered) - len(held) < 10, "only a fragment that is still partly on its way may be missing"


def test_a_plan_holds_one_selection_a_fragment_however_many_unrolls_that_has():
    rig = Rig(5, 5 * 300)
    rig.send(5 * 256)
    rig.send(5 * 256)
    assert [(s.start, s.stop) for s in rig.assembler.plan().selections] == [(0, 256), (0, 44)]
