import sys

import numpy as np
import pytest

from headrace import Recorder, read_recording
from headrace.replay.recordings.episodes import joiner as episode_joiner
from tests.support import run_script

WAYS = {
    "zstd": {},
    "plain": {"compress_columns": []},
    "snappy": {"write_method_kwargs": {"compression": "snappy"}},
    "json": {"write_method": "json"},
}


def record(folder, source, **options):
    with Recorder(folder, run_id="run", write_episodes=True, **options) as recorder:
        for _ in range(5):
            recorder.write(source.fragment(130))
    return sorted(path for path in folder.rglob("*") if path.is_file())


def long_and_short(steps):
    return steps("large image", num_envs=2, episode_length=lambda eps_id: 3 if eps_id % 3 == 1 else 301)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_long_episodes_among_short_ones_come_back_whole(tmp_path, steps, read_all, assert_same, options):
    record(tmp_path, source := long_and_short(steps), **options)
    lengths = np.bincount(source.expected()["eps_id"]).tolist()
    assert sorted(batch.count for batch in read_recording(tmp_path)) == sorted(lengths)
    assert_same(read_all(tmp_path), source.expected(), any_order=True)


def test_a_string_may_widen_within_a_long_episode(tmp_path, steps, read_all):
    source = steps("large image", num_envs=1, episode_length=lambda eps_id: -1)
    with Recorder(tmp_path, write_episodes=True) as recorder:
        for word in ("a", "wider", "b"):
            batch = source.fragment(500)
            batch["word"] = np.full(500, word)
            recorder.write(batch)
    assert read_all(tmp_path)["word"].tolist() == ["a"] * 500 + ["wider"] * 500 + ["b"] * 500


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_a_long_episode_is_cut_into_pieces_that_read_back_as_one(tmp_path, monkeypatch, steps, assert_same, options):
    monkeypatch.setattr(episode_joiner, "_MOST_PIECE_BYTES", 1 << 20)
    source = steps("large image", num_envs=1, episode_length=lambda eps_id: 500)
    with Recorder(tmp_path, write_episodes=True, max_rows_per_file=2, **options) as recorder:
        recorder.write(source.fragment(500))
    assert len(list(read_recording(tmp_path))) == 3
    (episode,) = read_recording(tmp_path, by_episode=True)
    assert_same(dict(episode), source.expected())


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_an_endless_episode_of_noise_takes_less_memory_than_its_size(tmp_path):
    program = r"""
        import re, numpy as np, headrace

        def megabytes(name):
            return int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1]) >> 10

        obs = np.random.default_rng(0).integers(256, size=(64, 1 << 16), dtype=np.uint8)
        batch = {"obs": obs, "new_obs": np.roll(obs, -1, 0), "actions": np.zeros(64), "rewards": np.zeros(64)}
        with headrace.Recorder("out", write_episodes=True) as recorder:
            before = megabytes("VmRSS")
            for _ in range(100):
                recorder.write(batch)
                recorder._writer.drain()  # Keeps the queue empty, where flush() would cut the episode.
        print(megabytes("VmHWM") - before)
    """
    assert int(run_script(tmp_path, program)) < 1.4 * 256
    for path in tmp_path.rglob("*.parquet"):
        path.unlink()
