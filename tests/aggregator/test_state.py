import json
import zipfile
from contextlib import contextmanager
from enum import Enum
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from headrace import HeadraceError, OptionError, OptionTypeError, SampleStream, WorkerSet, sample_stream
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import decode
from headrace.aggregator.saving import state
from headrace.core.errors import StorageError
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_no_counted_step_repeats, balanced, run_script

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {
    "num_workers": 0,
    "rollout_fragment_length": 5,
    "train_batch_size": 20,
    "replay_proportion": 1,
    "replay_buffer_num_slots": 8,
    "seed": 1,
}


def counting(**options):
    return sample_stream(CountingEnv, CountingPolicy, **OPTIONS | options)


@pytest.fixture
def saved(tmp_path):
    with counting() as stream:
        list(islice(stream, 10))
        stream.save(tmp_path / "state")
    return tmp_path / "state"


def test_a_resumed_stream_draws_as_the_first_would_have_and_repeats_no_step(tmp_path):
    with counting() as first:
        batches = list(islice(first, 10))
        first.save(tmp_path / "state")
        with counting(resume_from=tmp_path / "state") as second:
            rings = [stream._engine._queue._assembler._mixer.ring for stream in (first, second)]
            draws = [[decode([ring.draw()])["obs"].tolist() for _ in range(20)] for ring in rings]
            assert draws[0] == draws[1]
            assert second.stats()["episode_return_mean"] == first.stats()["episode_return_mean"]
            assert_no_counted_step_repeats(batches + list(islice(second, 10)))
            balanced(second)


@contextmanager
def on_clock(clock, **options):
    usual = {name: value for name, value in OPTIONS.items() if name != "num_workers"}
    with (
        WorkerSet(CountingEnv, CountingPolicy, 0, rollout_fragment_length=5) as workers,
        SampleStream(workers, AggregatorConfig(**usual | options), clock=lambda: clock.now) as stream,
    ):
        yield stream


def test_the_rate_of_a_resumed_stream_leaves_out_the_saved_steps(saved):
    with on_clock(clock := SimpleNamespace(now=0.0), resume_from=saved) as stream:
        fresh_steps = (~stream.next_batch()["replayed"]).sum()
        clock.now = 4.0
        assert stream.stats()["steps_per_s"] == fresh_steps / 4


def test_the_rates_stand_still_once_the_stream_is_closed():
    with on_clock(clock := SimpleNamespace(now=0.0)) as stream:
        list(islice(stream, 3))
        clock.now = 1e3
        before = stream.stats()
    clock.now = 2e3
    assert stream.stats()["steps_per_s"] == before["steps_per_s"] > 0


def test_saving_to_a_url_is_refused_instead_of_making_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with counting() as stream:
        with pytest.raises(StorageError, match="not a URL such as s3://bucket/state"):
            stream.save("s3://bucket/state")
        with pytest.raises(OptionTypeError, match="path must be"):
            stream.save(None)
    assert list(tmp_path.iterdir()) == []


def test_the_state_of_format_version_1_still_opens():
    with counting(resume_from=FIXTURES / "aggregator_state_v1.zip") as stream:
        assert (stream.stats()["num_batches"], stream.stats()["weights_version"]) == (10, 3)
        batch = stream.next_batch()
    assert batch["replayed"].sum() == 10
    assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)


def test_unrolls_and_demonstrations_of_format_version_2_still_open():
    with counting(resume_from=FIXTURES / "aggregator_state_v2.zip") as stream:
        assert (stream.stats()["num_batches"], stream.stats()["weights_version"]) == (10, 3)
        assert len(stream.pop_episodes()) == 17
        ring = stream._engine.saved().ring
        batch = stream.next_batch()
    assert (len(ring.kept), len(ring.fragments), ring.share) == (4, 4, 0.25)
    assert batch["replayed"].sum() == 10
    assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)


def test_groups_of_format_version_2_still_open():
    saved = FIXTURES / "aggregator_state_v2_groups.zip"
    with sample_stream("CartPole-v1", **OPTIONS, resume_from=saved, batch_mode="episodes", group_size=2) as stream:
        stored = decode(stream._engine.saved().ring.fragments)
        assert any(batch["replayed"].any() for batch in islice(stream, 3))
    assert np.diff(stored.offsets).tolist() == [36, 8, 17, 24, 30, 20, 37, 18]
    assert np.array_equal(stored["t"], np.concatenate([np.arange(length) for length in np.diff(stored.offsets)]))
    groups = stored["group"][stored.offsets[:-1]]
    assert np.array_equal(groups[::2], groups[1::2]) and len(set(groups)) == len(groups) // 2


def test_a_save_that_is_killed_leaves_the_previous_one_whole(saved):
    before = saved.read_bytes()
    program = f"""
        import os, signal, headrace
        from headrace.aggregator.saving import state
        with headrace.sample_stream("CartPole-v1", **{OPTIONS}) as stream:
            for _ in range(10):
                stream.next_batch()
            write = state._write_fragment
            state._write_fragment = lambda *args: (write(*args), print("dying", flush=True), os.kill(os.getpid(), 9))
            stream.save({str(saved)!r})
    """
    with pytest.raises(AssertionError, match="dying"):
        run_script(saved.parent, program)
    assert saved.read_bytes() == before


def test_a_damaged_or_newer_state_is_refused_by_name(saved, tmp_path):
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:-200])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": state.FORMAT.name, "format_version": 3}))
    for name, message in [("cut", "cut cannot be read"), ("newer", "format version 3"), ("absent", "No such file")]:
        with pytest.raises(HeadraceError, match=message):
            counting(resume_from=tmp_path / name)


def test_a_state_from_another_env_is_refused_by_column(saved):
    stream = sample_stream("CartPole-v1", resume_from=saved, **OPTIONS)
    with stream, pytest.raises(HeadraceError, match=r"saved replay buffer.*column"):
        stream.next_batch()


def first_unroll(**changes):
    return 1, "0/fragments/0.json", lambda index: index["unrolls"][0].update(changes)


def first_policy(**changes):
    return 2, "ring/fragments/0.json", lambda index: index["policies"][0].update(changes)


@pytest.mark.parametrize(
    ("version", "member", "change", "cause"),
    [
        (*first_unroll(record=-1), "a chunk is -1"),
        (*first_unroll(steps=6), "steps is 6"),
        (*first_unroll(num_finals=3), "a chunk has"),
        (1, "0/fragments/0.json", lambda index: index.update(unrolls=[]), "no unrolls"),
        (1, "manifest.json", lambda manifest: manifest["rings"][0].update(fragments=2), "lists 4"),
        (*first_policy(offsets=[0, 0]), "offsets do not rise"),
        (*first_policy(unroll_length=4), "do not follow unroll_length"),
        (*first_policy(item_offsets=[0, 2]), "item_offsets do not match"),
        (*first_policy(final_offsets=[0, 3]), "the place of|final observations"),
        (*first_policy(payload_size=10**6), "are left"),
        (2, "ring/fragments/0.json", lambda index: index.update(step_offsets=[0, 6]), "more steps than rows"),
        (2, "manifest.json", lambda manifest: manifest["ring"].update(fragments=2), "lists 4"),
        (2, "manifest.json", lambda manifest: manifest["ring"]["random_state"][1].pop(), "state vector"),
        (2, "manifest.json", lambda manifest: manifest.update(run=float("inf")), "run is inf"),
    ],
)
def test_a_state_that_contradicts_itself_is_refused_before_any_batch(saved, tmp_path, version, member, change, cause):
    saved = FIXTURES / "aggregator_state_v1.zip" if version == 1 else saved
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
        change(contents := json.loads(old.read(member)))
        for name in old.namelist():
            new.writestr(name, json.dumps(contents) if name == member else old.read(name))
    with pytest.raises(StorageError, match=cause):
        counting(resume_from=tmp_path / "new")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replay_proportion": 0, "replay_buffer_num_slots": 0}, "replay_proportion is 0"),
        ({"replay_buffer_num_slots": 6}, "replay_buffer_num_slots is 6"),
        ({"replay_buffer_max_bytes": 12_000}, "replay_buffer_max_bytes=12000"),
        ({"rollout_fragment_length": 10}, "in unrolls of 5"),
    ],
)
def test_saved_replay_that_does_not_fit_is_refused_until_it_is_given_up(saved, options, cause):
    with pytest.raises(OptionError, match=rf"{cause}.*resume_without=\['replay'\]"):
        counting(resume_from=saved, **options)
    with counting(resume_from=saved, resume_without=["replay"], **options) as stream:
        assert stream.next_batch().count == 20
        assert stream.stats()["num_batches"] == 11


def test_a_ring_that_is_full_to_its_byte_limit_resumes_under_that_limit_or_a_looser_one(tmp_path):
    with counting(replay_buffer_max_bytes=12_000) as stream:
        list(islice(stream, 10))
        stream.save(tmp_path / "state")
    for limit in (12_000, 10**6, None):
        with counting(resume_from=tmp_path / "state", replay_buffer_max_bytes=limit) as stream:
            assert stream.stats()["replay_bytes"] > 0


class Scored(CountingEnv):
    def step(self, action):
        return *super().step(action)[:4], {"level": 2**60 + 1, "nested": {7: 0.5, "won": True}}


def test_episodes_that_were_not_popped_come_once_after_a_resume(tmp_path):
    with sample_stream(Scored, **OPTIONS) as stream:
        list(islice(stream, 5))
        assert stream.pop_episodes()
        list(islice(stream, 5))
        stream.save(tmp_path / "state")
        unpopped, mean = stream.pop_episodes(), stream.stats()["episode_return_mean"]
    with sample_stream(Scored, resume_from=tmp_path / "state", **OPTIONS) as stream:
        stream.save(tmp_path / "again")
    with sample_stream(Scored, resume_from=tmp_path / "again", **OPTIONS) as stream:
        assert stream.stats()["episode_return_mean"] == mean
        assert stream.pop_episodes() == unpopped != []
        assert stream.pop_episodes() == []
    assert unpopped[0].info["nested"] == {7: 0.5, "won": True}


def test_episodes_whose_details_could_not_be_stored_are_refused_until_that_part_is_given_up(saved):
    loaded, agent = state.load_state(saved), Enum("Side", ["RED"]).RED
    details = {
        (("info", agent), "f"): (np.array([0]), np.array([0.5])),
        (("info", "huge"), "O"): (np.array([0]), np.array([2**70])),
    }
    state.save_state(saved, loaded._replace(episodes=loaded.episodes._replace(details=details)))
    with pytest.raises(OptionError, match=r"type Side.*resume_without=\['episodes'\]"):
        counting(resume_from=saved)
    with counting(resume_from=saved, resume_without=["episodes"]) as stream:
        assert stream.pop_episodes()[0].info == {"huge": 2**70}
