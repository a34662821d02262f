"""The JSON that RLlib's older API wrote."""

import base64
import json
import pickle
import zipfile

import lz4.frame
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import read_recording
from headrace.core.errors import StorageError
from headrace.replay.recordings.summary import describe_recording

LIMIT = "TimeLimit.truncated"


def saved(folder, *records):
    (path := folder / "output.json").write_text("\n".join(map(json.dumps, records)))
    return path


def batch(steps, **columns):
    obs = [[float(t)] for t in range(steps + 1)]
    usual = {"type": "SampleBatch", "eps_id": [1] * steps, "obs": obs[:-1], "new_obs": obs[1:], "actions": [0] * steps}
    return usual | {"rewards": [1.0] * steps, "dones": [False] * steps} | columns


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize("form", ["batch", "steps", "parquet", "map", "text"])
def test_a_time_limit_is_a_truncation(tmp_path, read_all, form, done):
    infos = [{}, {LIMIT: False}, {"lives": 3}, {LIMIT: True}]
    record = batch(4, eps_id=[1, 1, 2, 2], dones=[False, True, False, done], infos=infos)
    if form in ("batch", "text"):
        saved(tmp_path, record | {"infos": list(map(str, infos))} if form == "text" else record)
    elif form == "steps":
        pd.DataFrame(record).to_json(tmp_path / "a.json", orient="records", lines=True)
    elif form == "map":
        pairs = pa.array([list(info.items()) for info in [*infos[:2], {}, infos[3]]], pa.map_(pa.string(), pa.bool_()))
        pq.write_table(pa.table(record | {"type": ["SampleBatch"] * 4, "infos": pairs}), tmp_path / "a.parquet")
    else:
        pd.DataFrame(record).to_parquet(tmp_path / "a.parquet")
    for found in (read_all(tmp_path), read_all(tmp_path, columns=["terminateds", "truncateds"])):
        assert found["terminateds"].tolist() == [False, True, False, False]
        assert found["truncateds"].tolist() == [False, False, False, True]
    assert describe_recording(tmp_path)["episodes"] == 2


def test_episodes_that_only_a_time_limit_ends_are_counted(tmp_path):
    lines = [batch(3, eps_id=[eps_id] * 3, infos=[{}, {}, {LIMIT: True}]) for eps_id in range(5)]
    summary = describe_recording(saved(tmp_path, *lines))
    assert (summary["episodes"], summary["return_mean"]) == (5, 3)


@pytest.mark.parametrize("has_t", [False, True])
@pytest.mark.parametrize("by_policy", [False, True])
def test_agent_index_tells_agents_apart(tmp_path, has_t, by_policy):
    def line(t, end):
        steps = batch(4, agent_index=[0, 0, 1, 1], rewards=[1.0, 1.0, 10.0, 10.0], dones=[False, end] * 2)
        steps |= {"obs": [[t], [t + 1]] * 2, "new_obs": [[t + 1], [t + 2]] * 2}
        steps |= {"t": [t, t + 1] * 2} if has_t else {}
        return {"type": "MultiAgentBatch", "count": 2, "policy_batches": {"shared": steps}} if by_policy else steps

    path = saved(tmp_path, line(0, False), line(2, True))
    assert [x["rewards"].tolist() for x in read_recording(path, by_episode=True)] == [[1.0] * 4, [10.0] * 4]
    assert [describe_recording(path)[name] for name in ("return_min", "return_max")] == [4, 40]


def test_agents_that_take_turns_skip_values_of_t(tmp_path):
    turns = {"agent_index": [0, 1, 0, 1], "t": [0, 1, 2, 3], "dones": [False, False, True, True]}
    path = saved(tmp_path, batch(4, **turns, new_obs=[[2.0], [3.0], [4.0], [4.0]], rewards=[1.0, 10.0] * 2))
    summary = describe_recording(path)
    assert (summary["return_min"], summary["return_max"], summary.get("warning")) == (2, 20, None)


def packed(data):
    return base64.b64encode(lz4.frame.compress(data)).decode()


def under_rays_name(array):
    """As Ray's own pickler wrote an array. Without its frame, a pickle's names may change in length."""
    data = pickle.dumps(array, 5)
    data = data[:2] + data[11:]
    module, name = array.__reduce_ex__(5)[0].__module__, "_frombuffer"
    for old, new in ((module, "ray.cloudpickle.cloudpickle_fast"), (name, "_numpy_frombuffer")):
        data = data.replace(bytes([len(old)]) + old.encode(), bytes([len(new)]) + new.encode())
    assert b"_numpy_frombuffer" in data
    return data


def test_arrays_under_rays_name_for_frombuffer_are_admitted_and_nothing_else_of_rays(tmp_path, read_all):
    data = under_rays_name(obs := np.arange(6, dtype=np.float32).reshape(3, 2))
    np.testing.assert_array_equal(read_all(saved(tmp_path, batch(3, obs=packed(data))))["obs"], obs, strict=True)
    with pytest.raises(StorageError, match="only NumPy arrays"):
        read_all(saved(tmp_path, batch(3, obs=packed(data.replace(b"_numpy_frombuffer", b"_make_skel_func__")))))


def actions_in(path):
    return [[part.tolist() for part in found["actions"]] for found in read_recording(path)]


def test_a_tuple_of_actions_keeps_its_parts(tmp_path):
    parts = [[0, 1, 2], [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]]
    (found,) = read_recording(saved(tmp_path, batch(3, actions=parts)))
    assert type(found["actions"]) is tuple
    assert actions_in(tmp_path) == [parts]


def test_another_line_settles_whether_a_square_is_steps_or_parts(tmp_path):
    square, longer = batch(2, actions=[[0, 1], [2, 3]]), [[4, 5, 6], [7, 8, 9]]
    first, _ = read_recording(saved(tmp_path, square, batch(3, actions=longer)))
    assert type(first["actions"]) is tuple
    assert actions_in(tmp_path) == [[[0, 1], [2, 3]], longer]
    first, _ = read_recording(saved(tmp_path, square, batch(3, actions=np.transpose(longer).tolist())))
    assert first["actions"].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("square", [[[0, 1], [2, 3]], [[0.5, 1.5], [2.5, 3.5]]])
def test_a_square_that_nothing_settles_is_refused(tmp_path, square):
    with pytest.raises(StorageError, match="unflattened Tuple"):
        list(read_recording(saved(tmp_path, batch(2, actions=square))))
    assert next(read_recording(tmp_path, columns=["obs"])).count == 2


def test_a_zip_of_one_json_file_is_read(tmp_path, read_all):
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large.json", json.dumps(batch(3)))
    assert read_all(tmp_path / "large.zip")["obs"].tolist() == read_all(tmp_path)["obs"].tolist() == [[0], [1], [2]]
