"""The queue of batches, without Ray or threads."""

import numpy as np
import pytest

from headrace import MultiAgentBatch, SampleBatch
from headrace.aggregator.batch_queue import BatchQueue
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import decode
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.serving.packing import Packer
from headrace.core.codec.items import NEVER_STALE
from headrace.core.report import Report


def deliver(queue):
    queued = queue.plan(lambda: NEVER_STALE)
    queued.batch = decode(queued.plan.items)
    return queue.deliver(0)


def saved_rows(queue):
    return [n for fragment in queue.replay_state().fragments for n in decode([fragment])["n"].tolist()]


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_batch_that_an_interrupt_kept_back_stays_out_of_replay_when_rows_turn_uneven(is_dropped):
    options = {"replay_proportion": 0.001, "replay_buffer_num_slots": 9, "max_policy_lag": 0}
    queue = BatchQueue(AggregatorConfig(train_batch_size=4, **options), Ledger(), 0, steps_per_version=4)
    packer = Packer("worker", unroll_length=2)

    def send(*rows):
        queue.absorb(Report([packer.pack(SampleBatch({"n": np.array(rows)}), queue.version)]))

    send(0, 1)
    send(2, 3)
    queue.give_back(deliver(queue))
    send(4, 5, 6)
    assert saved_rows(queue) == []
    if is_dropped:
        queue.advance(1)
        send(7, 8, 9)
    else:
        assert queue.deliver(0).batch["n"].tolist() == [0, 1, 2, 3]
    send(10)
    deliver(queue)
    assert saved_rows(queue) == ([7, 8, 9] if is_dropped else list(range(7)))


def two_groups(fragment):
    """Every fragment names its groups 0 and 1. The column `true_group` tells them all apart."""
    names = np.array([0, 1, 0, 1])
    return SampleBatch({"group": names, "true_group": 2 * fragment + names}, lengths=[1] * 4)


def delivered(*fragments):
    packer = Packer("worker", unroll_length=50)
    return decode([packer.pack(fragment, 0) for fragment in fragments])


@pytest.mark.parametrize(
    "make",
    [
        lambda: delivered(two_groups(0), two_groups(1)),
        lambda: delivered(two_groups(0), two_groups(1)).compress().copy().select(slice(None)),
        lambda: SampleBatch.concat_samples([delivered(two_groups(0)), delivered(two_groups(1))]),
    ],
)
def test_equal_group_values_of_different_fragments_are_different_groups(make):
    batch = make()
    assert batch["group"].tolist() == [0, 0, 1, 1] * 2
    assert batch.select([5])["true_group"].tolist() == [2, 2]
    assert sorted(part["true_group"].tolist() for part in batch.minibatches(4)) == [[n, n] for n in range(4)]
    batch["group"] = batch["group"].copy()
    assert batch.select([0])["true_group"].tolist() == [0, 0, 2, 2]


def test_a_group_of_several_policies_stays_whole_and_apart_from_its_namesake():
    fragments = [MultiAgentBatch({"a": two_groups(index), "b": two_groups(index)}) for index in range(2)]
    parts = delivered(*fragments).minibatches(4)
    found = [[*part["a"]["true_group"].tolist(), *part["b"]["true_group"].tolist()] for part in parts]
    assert sorted(found) == [[n] * 4 for n in range(4)]
