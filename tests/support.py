"""Fakes and checks that several test files share."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import gymnasium as gym
import numpy as np
import psutil

from headrace.core import nest

TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))  # Its version depends on Gymnasium's.


class Workers:
    """The least that an aggregator can be given."""

    def __init__(self, actors):
        self.actors = list(actors)
        self.weight = 0

    def local_worker(self):
        return self

    def get_weights(self):
        return {"action": np.array(self.weight)}

    def remote_workers(self):
        return self.actors


class Numbering:
    """A user's own worker. Its rows hold its name, a running number and its weight."""

    def __init__(self, name=0, **options):
        self.configure(name, **options)

    def configure(self, name, rows=50, sleep=0.0, jitter=0.0, width=0, spoil=None):
        self.name, self.rows, self.sleep, self.jitter, self.width, self.spoil = name, rows, sleep, jitter, width, spoil
        self.sampled = 0
        self.received = []

    def sample(self):
        time.sleep(self.sleep + self.jitter * np.random.default_rng().random())
        numbers = self.sampled + np.arange(self.rows)
        self.sampled += self.rows
        columns = {
            "name": np.full(self.rows, self.name),
            "n": numbers,
            "actions": np.full(self.rows, self.received[-1]),
        }
        if self.width:
            columns["obs"] = np.random.default_rng(self.sampled).integers(256, size=(self.rows, self.width), dtype="u1")
        return self.spoil(columns) if self.spoil else columns

    def set_weights(self, weights):
        if weights["action"] < 0:
            raise ValueError("a negative weight")
        self.received.append(int(weights["action"]))

    def report(self):
        return self.sampled, self.received


def assert_same(one, other):
    (ours, structure), (theirs, other_structure) = nest.flatten(one), nest.flatten(other)
    assert structure == other_structure
    for a, b in zip(ours, theirs, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a is b or a.dtype == object or a.tobytes() == b.tobytes()


def parts(batch):
    return [dict(batch), batch.bootstrap_obs, batch.final_obs, batch.initial_state]


def fresh(batches, column):
    return np.concatenate([batch[column][~batch["replayed"]] for batch in batches])


def assert_in_order_without_gaps(batches):
    names, numbers = fresh(batches, "name"), fresh(batches, "n")
    for name in set(names.tolist()):
        assert numbers[names == name].tolist() == list(range((names == name).sum()))


def assert_no_counted_step_repeats(batches):
    steps = np.stack([fresh(batches, "eps_id"), fresh(batches, "t")], axis=1)
    assert len(np.unique(steps, axis=0)) == len(steps)
    assert len(np.unique(fresh(batches, "obs")[:, :3], axis=0)) == len(steps)


def balanced(stream):
    stats = stream.stats()
    held = stats["num_steps_delivered"] + stats["num_steps_dropped"] + stats["num_steps_buffered"]
    assert stats["num_steps_sampled"] == held
    return stats


def read_until(stream, done, seconds=90):
    """Reads batches until `done(batches)`. The deadline only turns a hang into a failure."""
    batches, deadline = [], time.monotonic() + seconds
    while not batches or not done(batches):
        assert time.monotonic() < deadline
        batches.append(stream.next_batch(timeout=seconds))
        balanced(stream)
    return batches


def route_of(stream):
    """The Requests or the Tree through which a stream reaches its actors."""
    return stream._engine._source._route


def aggregation_actors(stream):
    return [branch.supervisor.actor for branch in route_of(stream).branches]


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def pid_of(actor):
    import ray

    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()), timeout=60)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(actor, how=signal.SIGKILL):
    pid = pid_of(actor)
    os.kill(pid, how)
    return pid


def run_script(folder, text, python=sys.executable, timeout=150):
    """Runs a program in a process of its own, and returns what it printed."""
    script = folder / "program.py"
    script.write_text(textwrap.dedent(text))
    done = subprocess.run([python, script], cwd=folder, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"Exit code {done.returncode}.\n{done.stdout}{done.stderr}"
    return done.stdout
