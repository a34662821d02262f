"""Round trips through emulators that these tests start on loopback."""

import base64
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from datetime import datetime, timedelta

import numpy as np
import pyarrow.fs
import pytest

from headrace import HeadraceError, Recorder, SampleBatch, read_recording

pytestmark = pytest.mark.cloud

ACCOUNT, KEY = "dummyaccount", base64.b64encode(b"dummy key").decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port, folder, **environment):
    assert shutil.which(command[0]), f"{command[0]} is not on PATH; `tox -e cloud` installs it."
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 40
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait(10)


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    port = free_port()
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--in-memory"]
    with serving([*command, "--default-bucket=runs"], port, tmp_path_factory.mktemp("gcs")):
        yield {
            "access_token": "dummy",
            "credential_token_expiration": datetime.now() + timedelta(days=1),
            "scheme": "http",
            "endpoint_override": f"127.0.0.1:{port}",
            "retry_time_limit": timedelta(seconds=3),
        }


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with serving(command, port, tmp_path_factory.mktemp("azure"), AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}"):
        kwargs = {"account_name": ACCOUNT, "account_key": KEY}
        for service in ("blob", "dfs"):
            kwargs |= {f"{service}_storage_authority": f"127.0.0.1:{port}", f"{service}_storage_scheme": "http"}
        pyarrow.fs.AzureFileSystem(**kwargs).create_dir("runs")
        yield kwargs


BACKENDS = pytest.mark.parametrize(("emulator", "name", "scheme"), [("gcs", "gcs", "gs"), ("azure", "abs", "abfs")])


@BACKENDS
@pytest.mark.parametrize("method", ["parquet", "json"])
def test_rows_come_back_from_the_store(request, emulator, name, scheme, method):
    kwargs = request.getfixturevalue(emulator)
    frames = np.random.default_rng(0).integers(0, 256, (26, 12, 12), np.uint8)
    columns = {"obs": frames[:-1], "new_obs": frames[1:], "rewards": np.arange(25, dtype=np.float32)}
    options = {"filesystem_kwargs": kwargs, "write_method": method, "max_rows_per_file": 10}
    with Recorder(f"runs/{method}", filesystem=name, **options) as recorder:
        recorder.write(columns)
    batches = list(read_recording(f"{scheme}://runs/{method}", filesystem_kwargs=kwargs))
    assert [batch.count for batch in batches] == [10, 10, 5]
    for column, expected in columns.items():
        np.testing.assert_array_equal(SampleBatch.concat_samples(batches)[column], expected, strict=True)


@BACKENDS
def test_a_missing_bucket_fails_at_construction(request, emulator, name, scheme):
    with pytest.raises(HeadraceError, match="cannot be written to absent/folder"):
        Recorder(f"{scheme}://absent/folder", filesystem=name, filesystem_kwargs=request.getfixturevalue(emulator))
