import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid

import boto3
import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from moto.server import ThreadedMotoServer

from headrace import HeadraceError, Recorder
from headrace.core.errors import ResourceError, StorageError
from headrace.replay.recordings.writing import background


class Flaky(LocalFileSystem):
    """Each write takes the next of `faults`, and all writes fail while it is `down`."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.faults, self.down, self.running = [], False, threading.Event()
        self.running.set()

    def mv(self, source, target, **kwargs):
        assert self.running.wait(60)
        fault = self.faults.pop() if self.faults else None
        if self.down or fault == "refused":
            raise OSError("the disk is full")
        super().mv(source, target, **kwargs)
        if fault == "reply lost":
            raise OSError("timed out")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(background, "_PAUSES_S", (0, 0, 0))


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    faults=st.lists(st.sampled_from([None, "refused", "reply lost"]), min_size=4, max_size=20),
    max_rows=st.integers(1, 20),
    method=st.sampled_from(["parquet", "json"]),
    episodes=st.booleans(),
)
def test_failed_writes_lose_and_repeat_nothing(steps, read_all, assert_same, faults, max_rows, method, episodes):
    def fails(call, *arguments):
        try:
            call(*arguments)
        except StorageError:
            return True
        return False

    source, disk = steps(), Flaky()
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_rows_per_file": max_rows, "write_method": method, "write_episodes": episodes}
        recorder = Recorder(folder, filesystem=disk, **options)
        disk.faults = list(faults)
        for length in (5, 1, 4):
            fails(recorder.write, source.fragment(length))
        fails(recorder.flush)
        assert not all(fails(recorder.close) for _ in range(6))
        assert_same(read_all(folder), source.expected(), any_order=episodes)


def test_a_short_outage_goes_unnoticed_and_a_long_one_raises(tmp_path, steps, read_all, assert_same):
    source, disk = steps(), Flaky()
    recorder = Recorder(tmp_path, filesystem=disk)
    disk.faults = ["refused"] * 3
    recorder.write(source.fragment(2))
    recorder.flush()
    disk.down = True
    recorder.write(source.fragment(3))
    for call in (recorder.flush, recorder.close, recorder.close):
        with pytest.raises(StorageError, match="the disk is full"):
            call()
        assert recorder.buffer_size == 9
    disk.down = False
    recorder.close()
    assert_same(read_all(tmp_path), source.expected())


def test_write_reports_an_earlier_failure_and_keeps_its_own_batch(tmp_path, steps, read_all, assert_same):
    source, disk = steps(), Flaky()
    with Recorder(tmp_path, filesystem=disk, max_rows_per_file=20) as recorder:
        disk.down = True
        with pytest.raises(StorageError, match="rows are kept"):
            for _ in range(1000):
                recorder.write(source.fragment(2))
                time.sleep(0.01)
        with pytest.raises(StorageError):
            recorder.flush()
        disk.down = False
        recorder.write(source.fragment(2))
    assert_same(read_all(tmp_path), source.expected())


def test_the_buffer_is_bounded_while_storage_hangs(tmp_path, monkeypatch, read_all):
    monkeypatch.setattr(background, "_MOST_QUEUED_BYTES", 10_000)
    disk = Flaky()
    recorder = Recorder(tmp_path, filesystem=disk, max_rows_per_file=1, write_timeout_s=0.3)
    disk.running.clear()
    for t in range(3):
        recorder.write({"t": [t]})
    with pytest.raises(ResourceError, match="not taken"):
        recorder.write({"t": [3]})
    with pytest.raises(StorageError, match="write_timeout_s"):
        recorder.close()
    assert recorder.buffer_size == 3
    disk.running.set()
    for _ in range(100):
        try:
            recorder.close()
            break
        except StorageError:
            continue
    assert read_all(tmp_path)["t"].tolist() == [0, 1, 2]


KILLED = """
import itertools, os, signal, sys
import numpy as np
from headrace import Recorder

recorder, calls = Recorder(sys.argv[1], max_rows_per_file=10, write_method=sys.argv[2]), itertools.count()

def die_in_the_third_file(descriptor):
    if next(calls) == 2:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die_in_the_third_file
recorder.write({"t": np.arange(45)})
recorder.close()
"""


@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_worker_killed_while_writing_leaves_no_half_file_to_read(tmp_path, read_all, method):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path, method], timeout=60).returncode == -signal.SIGKILL
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 3
    assert read_all(tmp_path)["t"].tolist() == list(range(20))


def test_an_unknown_scheme_or_an_unwritable_place_fails_at_construction(tmp_path):
    with pytest.raises(HeadraceError, match="s4:// is unknown"):
        Recorder("s4://bucket/folder")
    (tmp_path / "file").touch()
    with pytest.raises(HeadraceError, match=r"cannot be written to .*file/below"):
        Recorder(tmp_path / "file/below")


def test_uris_and_filesystem_objects_name_places(tmp_path, steps, read_all, assert_same):
    places = [
        ((tmp_path / "a b").as_uri(), None),
        ("folder", pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())),
        (f"memory://{uuid.uuid4().hex}", None),
        (uuid.uuid4().hex, fsspec.filesystem("memory")),
    ]
    for output, filesystem in places:
        source = steps()
        with Recorder(output, filesystem=filesystem, max_rows_per_file=5) as recorder:
            recorder.write(source.fragment(4))
        assert_same(read_all(output, filesystem=filesystem), source.expected())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b", "folder"]


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    boto3.client("s3", endpoint_url=f"http://{endpoint}", **keys).create_bucket(Bucket="runs")
    yield {"access_key": "dummy", "secret_key": "dummy", "region": "us-east-1", "endpoint_override": endpoint} | {
        "scheme": "http"
    }
    server.stop()


def test_a_round_trip_through_s3(s3, steps, read_all, assert_same):
    source = steps("image")
    with Recorder("runs/one", filesystem="s3", filesystem_kwargs=s3, max_rows_per_file=7) as recorder:
        recorder.write(source.fragment(5))
    assert_same(read_all("s3://runs/one", filesystem_kwargs=s3), source.expected())
    uri = f"s3://dummy:dummy@runs/one?scheme=http&region=us-east-1&endpoint_override={s3['endpoint_override']}"
    assert_same(read_all(uri), source.expected())
    with pytest.raises(HeadraceError, match="cannot be written to absent/one"):
        Recorder("s3://absent/one", filesystem_kwargs=s3)
