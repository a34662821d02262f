import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from headrace import OptionTypeError, ReplayBuffer, SampleBatch, StorageError
from tests.replay.buffer_support import film, piece, rows
from tests.support import assert_same, run_script

FIXTURES = Path(__file__).parents[1] / "fixtures"


def scene(episode, start, stop):
    """Some steps of an episode of six, with every kind of leaf."""
    steps = film(episode, 6, size=16)
    for name, t in (("obs", np.arange(6)), ("new_obs", np.arange(1, 7))):
        pixels = (
            np.arange(256).reshape(16, 16) // 128 * (t[:, None, None, None] + np.arange(4)[:, None, None])
        ) + episode
        steps[name] = {"pixels": pixels.astype(np.uint8), "rest": (t * 0.5, np.char.multiply("é", t))}
    steps |= {"rewards": np.arange(6, dtype=np.float32), "action_mask": np.arange(6)[:, None] % 2 == [0, 1]}
    return SampleBatch(steps).select(np.arange(start, stop))


def write_fixtures(folder, version):
    """How the fixtures were made, each by the release that wrote its version."""
    steps = ReplayBuffer(12, n_step=2, gamma=0.5, alpha=1, max_bytes=10**6, seed=0)
    steps.add(scene(1, 0, 3), [1, 1, 1])
    steps.add(scene(2, 0, 6), [2] * 6, keep=True)
    steps.add(scene(3, 0, 5), [4] * 5)
    if version > 1:
        steps.add({**scene(5, 0, 2), "truncateds": [False, True], "new_action_mask": [[False, True], [True, False]]})
    steps.save(folder / f"replay_buffer_v{version}.zip")
    sequences = ReplayBuffer(12, sequence_length=2, burn_in=1, seed=0)
    sequences.add(SampleBatch(piece(1, 0, 6), unroll_length=2, initial_state=(np.array([10.0, 12.0, 14.0]),)))
    sequences.save(folder / f"replay_buffer_v{version}_sequences.zip")


def test_the_fixture_of_steps_opens_whole_and_goes_on():
    buffer = ReplayBuffer.load(FIXTURES / "replay_buffer_v1.zip")
    assert (len(buffer), buffer.num_drawable) == (12, 9)
    assert repr(buffer) == repr(ReplayBuffer(12, n_step=2, gamma=0.5, alpha=1, max_bytes=10**6))
    buffer.add(scene(3, 5, 6))
    drawn = buffer.sample(200, beta=1)
    assert set(zip(drawn["eps_id"], drawn["t"], strict=True)) == {(e, t) for e in (2, 3) for t in range(6)}
    for row, (episode, t) in enumerate(zip(drawn["eps_id"], drawn["t"], strict=True)):
        got, last = drawn.select([row]), scene(episode, min(t + 1, 5), min(t + 2, 6))
        np.testing.assert_equal((got["obs"], got["new_obs"]), (scene(episode, t, t + 1)["obs"], last["new_obs"]))
        assert got["rewards"] == (t + 0.5 * (t + 1) if t < 5 else 5) and got["discounts"] == (0.25 if t < 4 else 0)
        assert got["replay_weight"] == (1 if episode == 2 else 0.5)
    buffer.add(scene(4, 0, 6))
    assert set(buffer.sample(200)["eps_id"]) == {2, 4}


def test_the_fixture_of_version_2_has_the_mask_after_its_truncation():
    buffer = ReplayBuffer.load(FIXTURES / "replay_buffer_v2.zip")
    drawn = buffer.sample(200)
    assert len(buffer) == 12 and set(drawn["eps_id"]) == {2, 3, 5}
    assert (drawn["new_action_mask"][drawn["eps_id"] == 5] == [True, False]).all()


@pytest.mark.parametrize("version", [1, 2])
def test_the_fixture_of_sequences_opens_whole_and_goes_on(version):
    buffer = ReplayBuffer.load(FIXTURES / f"replay_buffer_v{version}_sequences.zip")
    assert buffer.num_drawable == 3
    buffer.add(SampleBatch(piece(1, 6, 8), unroll_length=2, initial_state=(np.array([16.0]),)))
    view = buffer.sample(100).unrolls()
    found = np.column_stack([view["initial_state"][0], np.where(view["valid"], view["obs"][:, :, 1], -1)])
    assert np.unique(found, axis=0).tolist() == [[10, -1, 0, 1], [10, 0, 1, 2], [12, 2, 3, 4], [14, 4, 5, 6]]


def test_sequences_of_version_1_keep_their_priorities_and_the_masks_in_their_observations():
    """It has 6 steps up to a truncation, in unrolls of 2. The priority is `2**t`, and the mask `[1, t < 6]`."""
    view = ReplayBuffer.load(FIXTURES / "replay_buffer_v1_masks.zip").sample(500, beta=1).time_major()
    whole = view["valid"][0]
    assert set(zip(view["t"][0, whole], view["replay_weight"][0, whole], strict=True)) == {
        (0, 1),
        (2, 1 / 4),
        (4, 1 / 16),
    }
    last = view["new_action_mask"][view["truncateds"]]
    assert len(last) and (last == [True, False]).all()


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        ("last_masks/slots", lambda data: np.int64(99).tobytes() + data[8:], "unknown steps"),
        ("last_masks/values", lambda data: data[1:], "wrong length"),
    ],
)
def test_masks_that_do_not_fit_their_steps_are_a_storage_error(tmp_path, member, edit, message):
    with zipfile.ZipFile(FIXTURES / "replay_buffer_v2.zip") as old, zipfile.ZipFile(tmp_path / "odd", "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name == member else old.read(name))
    with pytest.raises(StorageError, match=message):
        ReplayBuffer.load(tmp_path / "odd")


def test_an_empty_buffer_can_be_saved_under_any_name(tmp_path):
    buffer = ReplayBuffer(np.int64(5), gamma=np.float32(0.5), seed=1)
    buffer.save(path := str(tmp_path / "new folder" / "é [1]*"))
    twin = ReplayBuffer.load(path)
    for each in (buffer, twin):
        each.add(piece(0, 0, 5))
    assert_same(dict(twin.sample(9)), dict(buffer.sample(9)))


def test_a_damaged_file_is_a_storage_error_or_loses_nothing(tmp_path):
    whole, path = (FIXTURES / "replay_buffer_v1.zip").read_bytes(), tmp_path / "damaged"
    expected, refused = ReplayBuffer.load(FIXTURES / "replay_buffer_v1.zip").sample(50), 0
    damaged = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(0, len(whole), 29)]
    for data in [*damaged, *(whole[:size] for size in range(0, len(whole), 500))]:
        path.write_bytes(data)
        try:
            assert_same(dict(ReplayBuffer.load(path).sample(50)), dict(expected))
        except StorageError as error:
            refused += "damaged cannot be read as a replay buffer" in str(error)
    assert refused > len(damaged) / 2


def manifest_with(change):
    def edit(data):
        change(manifest := json.loads(data))
        return json.dumps(manifest)

    return "manifest.json", edit


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        (*manifest_with(lambda m: m.update(format_version=3)), "format version 3, which needs a newer Headrace"),
        (*manifest_with(lambda m: m["options"].update(gamma=2)), "gamma must be at most 1"),
        (*manifest_with(lambda m: m["contents"]["tables"]["steps"].update(rows=10**12)), "is not [0-9]+ bytes"),
        (*manifest_with(lambda m: m["contents"]["tables"]["steps"]["leaves"][0].__setitem__(0, "O")), "dtype"),
        (*manifest_with(lambda m: m["contents"]["tables"]["steps"]["leaves"][0].__setitem__(2, "whole")), "stored"),
        (*manifest_with(lambda m: m["contents"].update(optional=["x"])), "optional"),
        ("steps/fields/next", lambda data: np.int64(99).tobytes() + data[8:], "next is out of range"),
        ("steps/fields/mass", lambda data: np.float64("nan").tobytes() + data[8:], "mass is out of range"),
        ("observations/fields/uses", lambda data: bytes(len(data)), "uses"),
        ("oldest_first", lambda data: data[8:] + data[-8:], "oldest_first"),
        ("observations/chunks", lambda data: data[1:], "wrong length"),
    ],
)
def test_a_file_whose_parts_disagree_is_a_storage_error(tmp_path, member, edit, message):
    with zipfile.ZipFile(FIXTURES / "replay_buffer_v1.zip") as old, zipfile.ZipFile(tmp_path / "odd", "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name == member else old.read(name))
    with pytest.raises(StorageError, match=message):
        ReplayBuffer.load(tmp_path / "odd")


def test_what_is_no_saved_buffer_is_a_storage_error(tmp_path):
    for path in (tmp_path / "missing", tmp_path, FIXTURES / "aggregator_state_v1.zip"):
        with pytest.raises(StorageError, match="cannot be read as a replay buffer"):
            ReplayBuffer.load(path)
    with pytest.raises(OptionTypeError, match="path must be a string or a path"):
        ReplayBuffer.load(None)


def test_a_save_that_fails_leaves_no_file_and_harms_nothing(tmp_path):
    buffer = ReplayBuffer(10)
    buffer.add(rows(film(0, 5), slice(3)))
    (tmp_path / "folder").mkdir()
    with pytest.raises(StorageError, match="could not be written"):
        buffer.save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"] and buffer.sample(2).count == 2


@pytest.mark.parametrize(("offset", "damage"), [(16, bytes(12)), (20, b"\0\0\0\x40")], ids=["zeros", "a huge size"])
def test_a_damaged_entry_in_the_directory_is_refused(tmp_path, offset, damage):
    data = bytearray((FIXTURES / "replay_buffer_v1.zip").read_bytes())
    place = data.rindex(b"PK\1\2", 0, data.rindex(b"loose_ends")) + offset
    data[place : place + len(damage)] = damage
    (tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(StorageError, match="entry for loose_ends is damaged"):
        ReplayBuffer.load(tmp_path / "a.zip")


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StorageError, match="not a URL"):
        ReplayBuffer(10).save("s3://bucket/buffer.zip")
    assert list(tmp_path.iterdir()) == []


def test_a_signal_handler_may_save_the_buffer_whatever_it_interrupts(tmp_path):
    program = """
        import signal, numpy as np, headrace

        with headrace.sample_stream("CartPole-v1", num_workers=0) as stream:
            batch = stream.next_batch()
        buffer, saved = headrace.ReplayBuffer(2000, n_step=3, alpha=0.6), []
        buffer.add(batch)
        signal.signal(signal.SIGALRM, lambda *_: saved.append(buffer.save("buffer.zip")))
        for trial in range(30):
            signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 1e-4)
            while len(saved) == trial:
                buffer.add(batch)
                buffer.update_priorities(buffer.sample(256)["replay_key"], np.ones(256))
            print(headrace.ReplayBuffer.load("buffer.zip").sample(8).count)
    """
    assert run_script(tmp_path, program, timeout=60).split() == ["8"] * 30
