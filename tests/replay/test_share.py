"""`fill_replay(share=)`. A demonstration's action is 9, and a fresh one's is 0."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from headrace import OptionError, OptionTypeError, Recorder, RolloutWorker, sample_stream
from headrace.testing import CountingEnv, CountingPolicy

OPTIONS = {"replay_proportion": 1, "replay_buffer_num_slots": 50, "rollout_fragment_length": 5, "train_batch_size": 40}


def recording(folder, steps):
    worker = RolloutWorker(CountingEnv, CountingPolicy(config={"action": 9}), 1, steps)
    with worker, Recorder(folder) as recorder:
        recorder.write(worker.sample())
    return folder


def counting(**options):
    return sample_stream(CountingEnv, CountingPolicy, **OPTIONS | {"num_workers": 0, "seed": 0} | options)


def late_share(stream):
    """Of the replayed steps, once the ring has filled with fresh ones."""
    batches = list(islice(stream, 20, 60))
    assert not any(batch["actions"][~batch["replayed"]].any() for batch in batches)
    replayed = np.concatenate([batch["actions"][batch["replayed"]] for batch in batches])
    assert len(replayed) == pytest.approx(40 * 20, abs=40)
    return np.mean(replayed == 9)


@pytest.mark.parametrize("steps", [10, 1000], ids=["few", "more than fit"])
@pytest.mark.parametrize("share", [0, 0.25, 0.5, 1])
def test_the_share_holds_however_many_demonstrations_there_are(tmp_path, share, steps):
    with counting() as stream:
        assert stream.fill_replay(recording(tmp_path, steps), share=share) == min(steps, 250 if share == 1 else 245)
        assert late_share(stream) == pytest.approx(share, abs=0.01)


def test_without_a_share_they_count_as_any_other_unroll(tmp_path):
    with counting() as stream:
        stream.fill_replay(recording(tmp_path, 10))
        assert 0 < late_share(stream) < 0.1


def test_a_share_covers_earlier_and_later_calls_and_is_resumed(tmp_path):
    with counting() as stream:
        stream.fill_replay(recording(tmp_path / "first", 10))
        stream.fill_replay(recording(tmp_path / "second", 10), share=0.75)
        stream.fill_replay(recording(tmp_path / "third", 10))
        stream.save(tmp_path / "state")
    with counting(resume_from=tmp_path / "state") as stream:
        assert late_share(stream) == pytest.approx(0.75, abs=0.01)


def test_a_share_that_was_saved_in_format_version_1_still_holds():
    with counting(resume_from=Path(__file__).parents[1] / "fixtures" / "aggregator_state_v1_share.zip") as stream:
        assert late_share(stream) == pytest.approx(0.75, abs=0.01)


def test_a_tree_keeps_the_share_even_of_one_fragment(ray_cluster, tmp_path):
    with counting(num_workers=2, num_aggregation_workers=2, deterministic=True) as stream:
        assert stream.fill_replay(recording(tmp_path / "recording", 5), share=0.5) == 5
        assert late_share(stream) == pytest.approx(0.5, abs=0.03)
        stream.save(tmp_path / "state")
    with counting(resume_from=tmp_path / "state") as stream:
        assert late_share(stream) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (10, {"share": 1.5}, "from 0 to 1"),
        (10, {"share": "half"}, "share"),
        (10, {"share": 0.5, "keep": False}, "needs keep=True"),
        (3, {"share": 0.5}, "none was loaded"),
    ],
)
def test_a_share_that_cannot_be_kept_is_refused(tmp_path, steps, options, message):
    with counting() as stream, pytest.raises((OptionError, OptionTypeError), match=message):
        stream.fill_replay(recording(tmp_path, steps), **options)
