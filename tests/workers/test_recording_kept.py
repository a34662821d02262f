"""`save()` and SIGTERM leave every delivered step in a finished file."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

import headrace
from headrace.testing import CountingEnv

WAYS = {
    "inline": {"num_workers": 0},
    "channel": {"num_workers": 2},
    "tree over ray": {"num_workers": 2, "num_aggregation_workers": 1, "transport": "ray"},
}


def steps_in(batches):
    return {step for batch in batches for step in zip(batch["eps_id"].tolist(), batch["t"].tolist(), strict=True)}


@pytest.mark.parametrize("way", ["inline", *[pytest.param(way, marks=pytest.mark.slow) for way in list(WAYS)[1:]]])
def test_save_returns_once_every_delivered_step_is_in_a_file(request, tmp_path, way):
    if way != "inline":
        request.getfixturevalue("ray_cluster")
    with headrace.sample_stream(CountingEnv, output=tmp_path / "steps", **WAYS[way]) as stream:
        delivered = set()
        for _ in range(2):
            delivered |= steps_in(stream.next_batch() for _ in range(3))
            stream.save(tmp_path / "state")
            assert delivered <= steps_in(headrace.read_recording(tmp_path / "steps"))
    assert len(delivered) == 3000


JOB = """
import os, signal, sys, time
import numpy as np
import headrace

num_workers, handler = int(sys.argv[1]), sys.argv[2]
if handler == "own":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
options = dict(num_envs_per_worker=100, train_batch_size=5000, output="steps", output_max_seconds_per_file=3600)
stream = headrace.sample_stream("CartPole-v1", num_workers=num_workers, **options)
batches = [stream.next_batch() for _ in range(16)]
np.savez("delivered", **{name: np.concatenate([batch[name] for batch in batches]) for name in ("eps_id", "t")})
print("ready", flush=True)
time.sleep(300)
"""


@pytest.mark.hosts
@pytest.mark.parametrize(
    ("num_workers", "handler", "whom", "status"),
    [
        (0, "none", "learner", -signal.SIGTERM),
        (0, "own", "learner", 7),
        (1, "own", "learner", 7),
        (2, "none", "job", signal.SIGTERM),
    ],
)
def test_sigterm_finishes_the_recording_and_then_does_what_it_would_have(tmp_path, num_workers, handler, whom, status):
    command = [sys.executable, "-c", JOB, str(num_workers), handler]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        family = []
        try:
            assert job.stdout.readline() == "ready\n"
            family = psutil.Process(job.pid).children(recursive=True)
            for pid in [job.pid] + [process.pid for process in family if whom == "job"]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
            assert job.wait(90) == status
        finally:
            job.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert steps_in([np.load(tmp_path / "delivered.npz")]) <= steps_in(headrace.read_recording(tmp_path / "steps"))


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_closing_gives_sigterm_back_in_whatever_order(tmp_path, handler):
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        for stream in [headrace.sample_stream(CountingEnv, num_workers=0, output=tmp_path) for _ in range(2)]:
            stream.next_batch()
            stream.close()
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
