"""Batch assembly and replay mixing, without Ray."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace import HeadraceError, MultiAgentBatch, OptionError, SampleBatch
from headrace.aggregator import wire
from headrace.aggregator.assembly import Assembler
from headrace.aggregator.config import AggregatorConfig as Options
from headrace.aggregator.decoding import decode
from headrace.aggregator.serving.packing import Packer
from headrace.core.batch.episodes import Episodes
from headrace.core.codec.items import fresh_steps
from headrace.core.interfaces import FleetSpec
from headrace.core.report import Report
from tests.support import fresh


class Rig:
    def __init__(self, length, size, proportion=0.0, slots=100, **options):
        self.dropped, self.sent = [], 0
        config = Options(2, proportion, slots, size, length, seed=0, **options)
        self.assembler = Assembler(config, lambda items, for_age: self.dropped.append(items))
        self.packer = Packer("w", length)
        self.length = length

    def add(self, batch, version=0):
        (fragment,) = wire.loads(wire.dumps(Report([self.packer.pack(batch, version)]))).fragments
        if self.assembler.would_become_ragged(fragment):
            self.assembler.stop_cutting()
        self.assembler.add(fragment)
        self.sent += batch.count

    def send(self, rows, version=0):
        self.add(SampleBatch({"n": self.sent + np.arange(rows)}, unroll_length=self.length), version)

    def send_plain(self, rows):
        self.add(SampleBatch({"n": self.sent + np.arange(rows)}))

    def plans(self):
        return list(iter(lambda: self.assembler.fill() and self.assembler.finish(), None))

    def batches(self):
        return [decode(plan.items) for plan in self.plans()]

    def in_ring(self, undelivered=()):
        return [n for one in self.assembler.replay_state(undelivered).fragments for n in decode([one])["n"].tolist()]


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
def test_plans_that_are_undone_are_judged_again_and_nothing_is_lost(fragments, proportion):
    rig, versions = Rig(2, 6, proportion), []
    for unrolls, version in fragments:
        rig.send(2 * unrolls, version)
        versions += [version] * 2 * unrolls
    rig.assembler.undo(rig.plans())
    rig.assembler.drop_older_than(3)
    batches = rig.batches()
    young = [n for n, version in enumerate(versions) if version >= 3]
    delivered = fresh(batches, "n").tolist() if batches else []
    assert len(set(delivered)) == len(delivered) == len(young) - rig.assembler.fresh_steps
    assert {n for batch in batches for n in batch["n"].tolist()} <= set(young)
    assert fresh_steps(rig.dropped) == len(versions) - len(young)
    assert all(batch.count == 6 for batch in batches)


@given(st.integers(1, 600), st.integers(1, 70), st.integers(0, 12))
def test_every_accepted_setting_really_replays(size, length, slots):
    try:
        Options(2, 1.0, slots, size, length).check_fleet(FleetSpec(1, length, sets_unroll_length=True))
    except ValueError:
        assert slots * length <= -(-size // length) * length
        return
    rig = Rig(length, size, 1.0, slots)
    for _ in range(40):
        rig.send(length)
    assert rig.batches()[-1]["replayed"].any() or size <= length


@pytest.mark.parametrize(("size", "length", "slots", "enough"), [(120, 50, 3, 4), (500, 60, 9, 10)])
def test_a_ring_that_could_never_start_is_refused_with_the_remedy(size, length, slots, enough):
    fleet = FleetSpec(1, length, sets_unroll_length=True)
    with pytest.raises(ValueError, match=f"replay_buffer_num_slots={slots} .* Raise it to {enough}"):
        Options(2, 1.0, slots, size, length).check_fleet(fleet)
    Options(2, 1.0, enough, size, length).check_fleet(fleet)


def test_slots_for_fragments_of_unknown_size_are_refused_only_if_there_are_none():
    Options(2, 1.0, 1, 4000).check_fleet(FleetSpec())
    with pytest.raises(OptionError, match="replay_buffer_num_slots is 0"):
        Options(2, 1.0, 0, 4000).check_fleet(FleetSpec())


def test_a_ring_of_unexpectedly_small_fragments_replays_once_it_is_full():
    rig = Rig(50, 100, 1.0, slots=3)
    for _ in range(60):
        rig.send_plain(7)
    assert rig.batches()[-1]["replayed"].any()


@pytest.mark.parametrize("lengths", [(7, 20, 13, 13), (20, 7, 13, 13), (20, 10, 10, 20)])
def test_once_fragments_differ_in_length_each_is_one_sequence(lengths):
    rig = Rig(10, 25)
    for rows in lengths:
        rig.send_plain(rows)
    batches = rig.batches()
    assert [np.diff(batch.offsets).tolist() for batch in batches] == [list(lengths[:2]), list(lengths[2:])]
    assert fresh(batches, "n").tolist() == list(range(sum(lengths)))
    with pytest.raises(HeadraceError, match="padded"):
        batches[0].time_major()


def test_fragments_that_were_cut_before_any_differed_are_replayed_whole():
    rig = Rig(10, 20, 3.0, slots=4)
    for _ in range(4):
        rig.send_plain(20)
    rig.batches()
    for _ in range(3):
        rig.send_plain(21)
    later = rig.batches()[2:]
    assert {int(length) for batch in later for length in np.diff(batch.offsets)} == {20, 21}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_users_episodes_are_added_up_across_fragments(compressed, with_ids):
    packer, ends, episodes = Packer("w", 4), np.isin(np.arange(24), [2, 3, 16]), []
    for rows in np.arange(24).reshape(3, 8):
        columns = {"rewards": rows * 1.0, "terminateds": ends[rows]}
        batch = SampleBatch(columns | ({"eps_id": (ends.cumsum() - ends)[rows]} if with_ids else {}))
        episodes.append(packer.pack(batch.compress() if compressed else batch, 0).ended_episodes())
    assert Episodes.concatenate(episodes).table[["place", "return", "length"]].tolist() == [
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
        fragment = packer.pack(SampleBatch(columns, unroll_length=length), 0)
        assert fragment.ended_episodes().table[["place", "return", "length"]].tolist() == expected


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3), st.booleans()), min_size=20, max_size=40))
def test_under_a_lag_bound_the_ring_gets_exactly_the_unrolls_that_were_delivered(fragments):
    rig, delivered = Rig(2, 4, 0.001, slots=1000), []
    for unrolls, age, broadcasts in fragments:
        version = rig.sent // 10
        ages = np.random.default_rng(rig.sent).integers(age + 1, size=unrolls).repeat(2)
        columns = {"n": rig.sent + np.arange(2 * unrolls), "weights_version": np.maximum(version - ages, 0)}
        rig.add(SampleBatch(columns, unroll_length=2))
        if broadcasts:
            rig.assembler.undo(rig.plans())
            rig.assembler.drop_older_than(version - 1)
        plans = rig.plans()
        assert set(rig.in_ring(plans)) <= set(delivered)
        delivered += [n for plan in plans for n in fresh([decode(plan.items)], "n").tolist()]
    held = rig.in_ring()
    assert set(held) <= set(delivered)
    assert len(delivered) - len(held) < 20, "only the fragments that are still partly on their way may be missing"


def test_undoing_a_plan_brings_back_what_it_pushed_out_of_the_ring():
    rig = Rig(1, 4, 0.001, slots=3)
    for _ in range(9):
        rig.send(1)
    rig.plans()
    rig.assembler.undo([])
    before = rig.in_ring()
    for _ in range(12):
        rig.send(1)
    rig.assembler.undo(rig.plans())
    assert rig.in_ring() == before != []


def test_a_plan_holds_one_piece_a_fragment_however_many_unrolls_that_has():
    rig = Rig(5, 5 * 300)
    rig.send(5 * 256)
    rig.send(5 * 256)
    assert [(piece.start, piece.stop) for piece in rig.assembler.fill().items] == [(0, 256), (0, 44)]


def groups(sizes, first, shuffle):
    """Each row names its group, and says how many rows that has in all."""
    sequences = [(first + group, length, sum(lengths)) for group, lengths in enumerate(sizes) for length in lengths]
    shuffle(sequences)
    names, lengths, totals = np.transpose(sequences)
    return SampleBatch({"group": names.repeat(lengths), "total": totals.repeat(lengths)}, lengths=lengths)


GROUPS = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4)


@given(
    st.lists(st.tuples(GROUPS, st.integers(0, 2), st.booleans()), min_size=5, max_size=25),
    st.integers(1, 60),
    st.none() | st.integers(0, 30),
    st.sampled_from([0, 0.5, 2]),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_no_item_is_ever_torn_or_delivered_twice(fragments, size, headroom, proportion, two_policies, dice):
    ceiling = None if headroom is None else max(size, 27 * (1 + two_policies)) + headroom
    rig = Rig(5, size, proportion, slots=4, max_train_batch_size=ceiling)
    batches, version, num_groups = [], 0, 0
    for sizes, age, broadcasts in fragments:
        batch = groups(sizes, num_groups, dice.shuffle)
        num_groups += len(sizes)
        rig.add(MultiAgentBatch({"a": batch, "b": batch.copy()}) if two_policies else batch, max(version - age, 0))
        if broadcasts:
            rig.assembler.undo(rig.plans())
            if rig.assembler.fill():
                rig.assembler.make_room_for_older_than(version)
        batches += rig.batches()
        version += broadcasts
        rig.assembler.drop_older_than(version - 1)
    seen = set()
    for batch in batches:
        assert batch.count <= (ceiling or batch.count)
        assert ceiling or batch.count >= size
        only = batch["a"] if two_policies else batch
        if two_policies:
            assert np.array_equal(only["group"], batch["b"]["group"])
        for name in set(only["group"].tolist()):
            rows = only["group"] == name
            fresh_rows, total = (rows & ~only["replayed"]).sum(), only["total"][rows][0]
            assert rows.sum() % total == 0
            assert fresh_rows == (0 if name in seen else total)
            seen.add(name)
    delivered = sum(
        int((~part["replayed"]).sum()) for one in batches for part in (one.values() if two_policies else [one])
    )
    assert rig.sent == delivered + fresh_steps(rig.dropped) + rig.assembler.fresh_steps


@given(st.lists(st.integers(1, 30), min_size=10, max_size=40), st.integers(1, 50))
def test_a_batch_is_the_fewest_whole_sequences_that_reach_its_size(lengths, size):
    rig = Rig(5, size)
    rig.add(SampleBatch({"n": np.arange(sum(lengths))}, lengths=lengths))
    batches = rig.batches()
    assert all(batch.offsets[-2] < size <= batch.count for batch in batches)
    found = [length for batch in batches for length in np.diff(batch.offsets).tolist()]
    assert found == lengths[: len(found)]


def test_an_item_that_can_never_fit_under_the_ceiling_is_an_error():
    rig = Rig(5, 10, max_train_batch_size=12)
    rig.add(SampleBatch({"group": np.arange(24) // 12}, lengths=[12, 12]))
    with pytest.raises(OptionError, match=r"w gave 13 rows .* max_train_batch_size is 12"):
        rig.add(SampleBatch({"group": np.zeros(13, int)}, lengths=[6, 7]))
    assert [batch.count for batch in rig.batches()] == [12, 12]


def test_a_ceiling_does_not_favour_short_items_in_replay():
    rig = Rig(5, 10, 3.0, slots=2, max_train_batch_size=10)
    drawn = []
    for _ in range(400):
        rig.add(SampleBatch({"length": np.repeat([1, 9], [1, 9])}, lengths=[1, 9]))
        for batch in rig.batches():
            drawn += batch["length"][batch.offsets[:-1]][batch["replayed"][batch.offsets[:-1]]].tolist()
    assert drawn.count(9) / len(drawn) == pytest.approx(0.5, abs=0.04)


def test_a_negative_version_exempts_its_row_from_the_bound():
    rig = Rig(5, 4)
    rig.assembler.drop_older_than(3)
    rig.add(SampleBatch({"weights_version": np.array([-1, 3, -1, 2, -1, -1])}, lengths=[2, 2, 2]))
    assert rig.batches()[0]["weights_version"].tolist() == [-1, 3, -1, -1]
    assert fresh_steps(rig.dropped) == 2


def test_unrolls_around_one_that_was_dropped_are_never_joined_in_replay():
    rig = Rig(2, 4, 0.001)
    rig.assembler.drop_older_than(1)
    rig.add(SampleBatch({"n": np.arange(6), "weights_version": np.repeat([1, 0, 1], 2)}))
    rig.batches()
    rig.add(SampleBatch({"n": np.arange(6, 9)}), 1)
    rig.batches()
    stored = decode(rig.assembler.replay_state([]).fragments[:1])
    assert (stored["n"].tolist(), stored.offsets.tolist()) == ([0, 1, 4, 5], [0, 2, 4])
