"""A Recorder encodes a large batch from the caller's own memory, unless the caller would wait long for that."""

import signal
import threading
import tracemalloc

import pytest

from headrace import ClosedError, Recorder, StorageError
from headrace.replay.recordings.location import StoragePath
from headrace.replay.recordings.writing import background, file_splitter


def overwrite(batch):
    for array in (*batch.values(), batch.bootstrap_obs, batch.final_obs):
        array[...] = 0


def is_copied(recorder, batch):
    tracemalloc.start()
    try:
        recorder.write(batch)
        return tracemalloc.get_traced_memory()[1] > batch["obs"].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write_episodes", [False, True])
def test_a_large_batch_may_be_changed_once_write_returns(tmp_path, steps, read_all, assert_same, write_episodes):
    source = steps("large image")
    with Recorder(tmp_path, write_episodes=write_episodes) as recorder:
        for _ in range(3):
            batch = source.fragment(300)
            assert batch.nbytes > file_splitter.BULK_BYTES
            recorder.write(batch)
            overwrite(batch)
    assert_same(read_all(tmp_path), source.expected(), any_order=True)


def test_the_few_steps_of_a_batch_with_a_large_state_are_not_kept_as_views(tmp_path, steps, read_all, assert_same):
    source = steps()
    batch = source.fragment(4)
    batch.parts["initial_state"] = batch.bootstrap_obs.repeat(file_splitter.BULK_BYTES // 16, axis=1)
    with Recorder(tmp_path) as recorder:
        recorder.write(batch)
        overwrite(batch)
    assert_same(read_all(tmp_path), source.expected())


def test_a_large_batch_is_copied_only_once_encoding_has_proved_slow(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(background, "_WARM_UP_S", 1e-9)
    monkeypatch.setattr(background, "_QUICK_BYTES_PER_S", 1e18)
    source = steps("large image")
    with Recorder(tmp_path) as recorder:
        assert not is_copied(recorder, source.fragment(900))
        assert is_copied(recorder, source.fragment(900))


def test_large_batches_do_not_wait_for_storage(tmp_path, monkeypatch, steps, read_all, assert_same):
    source = steps("large image")
    storage_is_back = threading.Event()
    put = StoragePath.put

    def stalled_put(place, *parts):
        storage_is_back.wait(20)
        put(place, *parts)

    with Recorder(tmp_path, max_rows_per_file=500) as recorder:
        monkeypatch.setattr(StoragePath, "put", stalled_put)
        for _ in range(2):
            recorder.write(batch := source.fragment(300))
            overwrite(batch)
        assert recorder.buffer_size == 1800
        storage_is_back.set()
    assert_same(read_all(tmp_path), source.expected())


@pytest.mark.timeout(20)
def test_a_write_that_a_close_overtakes_is_refused(tmp_path, monkeypatch, steps, read_all, assert_same):
    source = steps("large image")
    recorder = Recorder(tmp_path)
    recorder.write(source.fragment(1))
    recorder.flush()
    expected = source.expected()
    # As a signal handler or another thread would, while `write` looks at the batch.
    monkeypatch.setattr(recorder, "_provenance", lambda module_id: recorder.close())
    with pytest.raises(ClosedError):
        recorder.write(source.fragment(300))
    assert recorder.buffer_size == 0
    assert_same(read_all(tmp_path), expected)


@pytest.mark.timeout(20)
def test_an_encoding_that_stalls_ends_the_wait_and_loses_no_row(tmp_path, monkeypatch, steps, read_all, assert_same):
    source = steps("large image")
    may_encode = threading.Event()
    add = file_splitter.FileSplitter.add_borrowed
    monkeypatch.setattr(file_splitter.FileSplitter, "add_borrowed", lambda *args: may_encode.wait(10) and add(*args))
    monkeypatch.setattr(background, "_ENCODING_S", 0.01)
    with Recorder(tmp_path) as recorder:
        with pytest.raises(StorageError, match="Leave the batch unchanged"):
            recorder.write(source.fragment(300))
        may_encode.set()
    assert_same(read_all(tmp_path), source.expected())


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_as_the_first_batch_is_lent_loses_no_row(tmp_path, monkeypatch, steps, read_all, assert_same):
    source = steps("large image")
    submit = background.BackgroundWriter.submit

    def interrupted_submit(*args):
        monkeypatch.undo()
        submit(*args)
        signal.raise_signal(signal.SIGINT)

    with Recorder(tmp_path) as recorder:
        monkeypatch.setattr(background.BackgroundWriter, "submit", interrupted_submit)
        with pytest.raises(KeyboardInterrupt):
            recorder.write(batch := source.fragment(300))
        overwrite(batch)
    assert_same(read_all(tmp_path), source.expected())
