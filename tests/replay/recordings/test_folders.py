"""Links double no step, partition columns come back, and end flags under other names are refused."""

import os
import shutil
import socket
import zipfile

import fsspec
import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

from headrace import Recorder, read_recording
from headrace.core.errors import BatchError, StorageError
from headrace.inspection import describe
from headrace.replay.recordings.demonstrations import as_unrolls
from headrace.stream import fleet_plan


def record(folder, rewards, **columns):
    with Recorder(folder, run_id="run") as recorder:
        recorder.write({"rewards": rewards, **columns})
    (path,) = folder.rglob("*.parquet")
    return path


def test_no_kind_of_link_doubles_a_step(tmp_path, read_all):
    root = tmp_path / "root"
    file = record(root, [1, 2])
    record(tmp_path / "beside", [9])
    record(tmp_path / "elsewhere", [3])
    record(root / "_hidden", [4])
    links = {"env/latest": "run", "env/loop": "..", "env/again": ".", "up": "..", "a.parquet": file, "gone": "nothing"}
    links |= {"x": tmp_path / "elsewhere", "y": tmp_path / "elsewhere", "z": "_hidden", "self": "self"}
    for name, target in links.items():
        os.symlink(target, root / name)
    os.link(file, file.with_name("hard.parquet"))
    assert read_all(root)["rewards"].tolist() == [1, 2, 3, 4]
    assert read_all([root, root / "env/latest", root / "a.parquet", root])["rewards"].tolist() == [1, 2, 3, 4]
    assert read_all(root, filesystem=fsspec.filesystem("file"))["rewards"].tolist() == [1, 2, 3, 4]
    subtree = pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())
    assert read_all("root", filesystem=subtree)["rewards"].tolist() == [1, 2, 3, 4]


def test_a_link_to_a_file_that_is_gone_is_refused(tmp_path):
    record(tmp_path, [1])
    os.symlink("nothing", tmp_path / "more.parquet")
    with pytest.raises(StorageError, match=r"more\.parquet"):
        read_recording(tmp_path)


def test_an_archive_beside_recordings_adds_only_the_steps_that_they_lack(tmp_path, read_all):
    root = tmp_path / "root"
    copied, other = record(root, [1, 2]), record(tmp_path / "other", [3, 4])
    with zipfile.ZipFile(root / "backup.zip", "w") as archive:
        archive.write(copied, "renamed.parquet")
        archive.write(other, copied.name)
    for name in ("manifest.json", "train.py"):
        with zipfile.ZipFile(root / f"with-{name}-inside.zip", "w") as archive:
            archive.writestr(name, "{}")
    assert read_all(root)["rewards"].tolist() == [1, 2, 3, 4]


def test_a_worker_on_another_host_must_see_the_learners_folder(tmp_path, monkeypatch):
    def recording(output):
        with fleet_plan("CartPole-v1", None, 1, 1, {"output": output}) as plan:
            return plan.recorder

    shared, own = recording(tmp_path / "out"), recording(f"file://{tmp_path}/out")
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    shared(worker_index=1).close()
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(StorageError, match="another folder on another-node"):
        shared(worker_index=1)
    own(worker_index=1).close()


@pytest.mark.parametrize(
    "values",
    [[1, -2], [0.5, 1.0], [True, False], ["walk/run =é", "x"], ["1", "a"], ["007", "7"], ["1.1", "1.10"]],
    ids=str,
)
def test_a_partition_column_comes_back_with_its_values(tmp_path, read_all, values):
    pd.DataFrame({"rewards": [0, 1], "task": values, "seed": [5, 5]}).to_parquet(
        tmp_path, partition_cols=["task", "seed"]
    )
    for path in (tmp_path, list(tmp_path.iterdir()), list(tmp_path.rglob("*.parquet"))):
        rows = read_all(path, columns=["rewards", "task", "seed"])
        np.testing.assert_array_equal(rows["task"][rows["rewards"].argsort()], np.array(values), strict=True)
        assert rows["seed"].tolist() == [5, 5]
    assert "task" in read_all(tmp_path)


def test_a_recorded_column_has_its_own_dtype_again(tmp_path, read_all):
    columns = {"actions": np.array([0, 1], np.int8), "level": np.array(["1", "2"])}
    table = pq.read_table(record(tmp_path / "old", [0.0, 1.0], **columns))
    pq.write_to_dataset(table, tmp_path / "new", partition_cols=list(columns))
    for name, expected in columns.items():
        np.testing.assert_array_equal(read_all(tmp_path / "new")[name], expected, strict=True)


def test_a_folder_further_up_is_a_partition_only_below_the_one_that_was_named(tmp_path, read_all):
    record(tmp_path / "lr=0.5", [1])
    assert read_all(tmp_path)["lr"].tolist() == [0.5]
    assert "lr" not in read_all(tmp_path / "lr=0.5")


@pytest.mark.parametrize("names", [["done"], ["terminals", "timeouts"], ["dones", "timeouts"], ["terminated"]], ids=str)
@pytest.mark.parametrize("form", ["parquet", "jsonl", "partitioned"])
def test_end_flags_under_other_names_are_refused_unless_they_are_asked_for(tmp_path, steps, names, form):
    frame = pd.DataFrame({"rewards": [0.0, 1.0], **dict.fromkeys(names, (False, True))})
    if form == "jsonl":
        frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    else:
        frame.to_parquet(tmp_path / "a.parquet", partition_cols=names[-1:] if form == "partitioned" else None)
    like = steps().fragment(1)
    for read in (
        lambda: list(read_recording(tmp_path)),
        lambda: list(read_recording(tmp_path, columns=["rewards"], by_episode=True)),
        lambda: list(as_unrolls(tmp_path, like)),
        lambda: describe(str(tmp_path)),
    ):
        with pytest.raises(StorageError, match="looks like a mark of episodes' ends"):
            read()
    found = [flag for batch in read_recording(tmp_path, columns=names[-1:]) for flag in batch[names[-1]]]
    assert found == [False, True]


def test_a_recorder_refuses_them_too(tmp_path):
    with Recorder(tmp_path) as recorder, pytest.raises(BatchError, match="'done'"):
        recorder.write({"rewards": [1.0], "done": [True]})


def test_minaris_own_files_are_refused_with_the_way_to_convert_them(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=3), data_format="parquet")
    env.reset(seed=0)
    for _ in range(3):
        env.step(0)
    with pytest.warns(UserWarning, match="None"):
        env.create_dataset("cart-v0")
    env.close()
    (file,) = (tmp_path / "cart-v0").rglob("*.parquet")
    for path in (file, file.parent, tmp_path / "cart-v0"):
        with pytest.raises(StorageError, match="Minari's own"):
            list(read_recording(path, columns=["rewards"]))
