"""What `set_attr` has set goes on in a resumed stream."""

import enum
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

from headrace import OptionError, SimpleAggregator, WorkerError, WorkerSet, sample_stream
from headrace.testing import CountingEnv
from tests.workers.test_env_calls import SMALL, Course

INLINE = SMALL | {"num_workers": 0}


def save_with(path, settings, **options):
    with sample_stream(Course, **INLINE | options) as stream:
        for name, value in settings.items():
            stream.workers.set_attr(name, value)
        stream.save(path)
    return path


def test_settings_hold_from_the_first_reset_and_keep_their_types_through_two_resumes(tmp_path):
    tasks = {"goal": (2, 3), 4: np.float32([[1, 2]]), "at": np.int8(3), "$s": {1, 2}, "file": Path("a"), "x": np.inf}
    save_with(tmp_path / "state", {"level": [3, 4], "tasks": tasks})
    for _ in range(2):
        with sample_stream(Course, resume_from=tmp_path / "state", **INLINE) as stream:
            assert set(stream.next_batch()["info"]["level"]) == {3, 4}
            assert repr(stream.workers.get_attr("tasks")) == repr([tasks] * 2)
            stream.save(tmp_path / "state")


def test_more_envs_take_a_lists_values_in_turn_and_fewer_may_lose_none(tmp_path):
    saved = save_with(tmp_path / "state", {"level": [3, 4], "tasks": [["a"]] * 2})
    with sample_stream(Course, resume_from=saved, **INLINE | {"num_envs_per_worker": 3}) as stream:
        assert stream.workers.get_attr("level") == [3, 4, 3]
    fewer = INLINE | {"num_envs_per_worker": 1, "resume_from": saved}
    with pytest.raises(OptionError, match=r"each of 2 envs, but there are now 1.*resume_without=\['level'\]"):
        sample_stream(Course, **fewer)
    with sample_stream(Course, **fewer, resume_without=["level"]) as stream:
        assert (stream.workers.get_attr("level"), stream.workers.get_attr("tasks")) == ([0], [["a"]])


@pytest.mark.parametrize(
    "value",
    [object(), enum.IntEnum("Task", ["EASY"]).EASY, {"at": namedtuple("Place", "x")(1)}, np.array([None])],
    ids=["object", "enum", "named tuple", "objects in an array"],
)
def test_a_value_that_would_not_come_back_as_it_was_is_saved_as_a_refusal(tmp_path, value):
    saved = save_with(tmp_path / "state", {"tasks": value, "level": 2})
    with pytest.raises(OptionError, match=r"without pickle.*resume_without=\['tasks'\]"):
        sample_stream(Course, resume_from=saved, **INLINE)
    with sample_stream(Course, resume_from=saved, resume_without=["tasks"], **INLINE) as stream:
        assert stream.workers.get_attr("level") == [2, 2]


def test_what_was_set_on_the_new_worker_set_stays(tmp_path):
    saved = save_with(tmp_path / "state", {"tasks": object(), "level": 2, "width": 1})
    with WorkerSet(Course, num_workers=0) as workers:
        workers.set_attr("tasks", "mine")
        workers.set_attr("level", 9)
        with SimpleAggregator(workers, resume_from=saved):
            assert [workers.get_attr(name) for name in ("tasks", "level", "width")] == [["mine"], [9], [1]]


class Flat(CountingEnv):
    level = property(lambda self: 0)


def test_an_env_that_refuses_a_saved_setting_names_the_cure(tmp_path):
    with pytest.raises(OptionError, match=r"resume_without=\['level'\]"):
        sample_stream(Flat, num_workers=0, resume_from=save_with(tmp_path / "state", {"level": 2}))


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_remote_workers_take_the_saved_settings_before_they_sample(tmp_path):
    saved = save_with(tmp_path / "state", {"level": [3, 4]})
    with sample_stream(Course, resume_from=saved, **SMALL | {"num_workers": 2, "num_envs_per_worker": 1}) as stream:
        assert set(stream.next_batch()["info"]["level"]) <= {3, 4}
        stream.workers.resize(3)
        assert stream.workers.get_attr("level") == [3, 4, 3]
    refusal = pytest.raises((OptionError, WorkerError), match=r"resume_without=\['level'\]")
    with refusal, sample_stream(Flat, num_workers=2, resume_from=saved) as stream:
        stream.next_batch()
