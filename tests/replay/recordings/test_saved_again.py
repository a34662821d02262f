"""Files as people save them again give the same episodes, or a message that names the cause."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headrace import Recorder, SampleBatch, read_recording
from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.replay.recordings.demonstrations import as_unrolls
from headrace.replay.recordings.summary import describe_recording

pl = pytest.importorskip("polars")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NULLABLE = {"t": "Int64", "rewards": "Float32", "terminateds": "boolean", "module_id": "category"}
TOTALS = ("steps", "episodes", "return_mean", "return_min", "return_max")


def with_duckdb(old, new, order="hash(eps_id, t)", **options):
    duckdb.from_parquet(str(old)).order(order).to_parquet(str(new), **options)


def split_in_three(old, new):
    new.mkdir()
    frame = pd.read_parquet(old).sample(frac=1, random_state=0)
    for part in range(3):
        frame.iloc[part::3].to_parquet(new / f"part-{part}.parquet")


def as_json(old, new):
    pd.read_parquet(old).sort_values("rewards").to_json(new, orient="records", lines=True, double_precision=15)


TOOLS = {
    "pandas sorted": lambda old, new: pd.read_parquet(old).sort_values("eps_id").to_parquet(new),
    "pandas shuffled into three": split_in_three,
    "pandas partitioned": lambda old, new: pd.read_parquet(old).to_parquet(new, partition_cols=["terminateds"]),
    "pandas indexed": lambda old, new: pd.read_parquet(old).set_index(["eps_id", "t"]).sort_index().to_parquet(new),
    "pandas nullable": lambda old, new: pd.read_parquet(old).astype(NULLABLE).to_parquet(new),
    "polars reversed": lambda old, new: pl.read_parquet(old).reverse().write_parquet(new, row_group_size=16),
    "polars partitioned": lambda old, new: pl.read_parquet(old).write_parquet(new, partition_by="run_id"),
    "duckdb shuffled": with_duckdb,
    "duckdb partitioned": lambda old, new: with_duckdb(old, new, "t desc", partition_by=["module_id", "eps_id"]),
    "pyarrow by t": lambda old, new: pq.write_table(pq.read_table(old).sort_by("t"), new, row_group_size=7),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory, steps):
    """For each kind of observation: one file of 90 steps, and those steps."""
    made = {}
    for space in ("vector", "image", "nested", "large nested"):
        folder, source = tmp_path_factory.mktemp(space), steps(space)
        with Recorder(folder) as recorder:
            for _ in range(6):
                recorder.write(source.fragment(5))
        made[space] = next(folder.rglob("*.parquet")), source.expected()
    return made


def episodes_of(path):
    found = {int(episode["eps_id"][0]): dict(episode) for episode in read_recording(path, by_episode=True)}
    return dict(sorted(found.items()))


def totals(path):
    summary = describe_recording(path)
    assert "warning" not in summary
    return [summary[name] for name in TOTALS]


def assert_equal_values(found, expected):
    (ours, structure), (theirs, other) = nest.flatten(found), nest.flatten(expected)
    assert structure == other
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a.astype(b.dtype), b, strict=True)


def assert_same_recording(new, old, expected, steps, space):
    assert_equal_values(episodes_of(new), episodes_of(old))
    assert totals(new) == totals(old)
    like = steps(space, num_envs=1).fragment(1)
    shown = SampleBatch.concat_samples(as_unrolls(new, like))
    by_step, known = (np.lexsort([x["t"], -x["action_logp"]]) for x in (shown, expected))
    assert_equal_values(nest.take(shown.next_obs(), by_step), nest.take(expected["new_obs"], known))
    np.testing.assert_array_equal(shown["terminateds"][by_step], expected["terminateds"][known])
    # Each of the three envs may have left one episode unfinished.
    assert 0 <= shown["truncateds"].sum() - expected["truncateds"].sum() <= 3


@pytest.mark.parametrize("space", ["vector", "image", "nested", "large nested"])
@pytest.mark.parametrize("tool", TOOLS)
def test_another_tool_and_another_order_change_no_episode(original, steps, tmp_path, tool, space):
    old, expected = original[space]
    TOOLS[tool](old, new := tmp_path / "again.parquet")
    assert_same_recording(new, old, expected, steps, space)


@pytest.mark.parametrize("space", ["vector", "image"])
@pytest.mark.parametrize("name", ["again.jsonl", "again.json.gz", "again.zip"])
def test_parquet_saved_as_json_lines_gives_the_same_episodes(original, steps, tmp_path, name, space):
    old, expected = original[space]
    as_json(old, tmp_path / name)
    assert_same_recording(tmp_path, old, expected, steps, space)


@pytest.mark.parametrize("space", ["vector", "image"])
@pytest.mark.parametrize("tool", ["pandas", "polars", "duckdb"])
def test_json_lines_saved_again_give_the_same_episodes(original, steps, tmp_path, read_all, tool, space):
    parquet, expected = original[space]
    with Recorder(tmp_path / "old", write_method="json") as recorder:
        recorder.write(read_all(parquet))
    old, new = str(next(tmp_path.rglob("*.jsonl"))), str(tmp_path / "again.jsonl")
    if tool == "pandas":
        frame = pd.read_json(old, lines=True, precise_float=True).sort_values("rewards", ascending=False)
        frame.to_json(new, orient="records", lines=True, double_precision=15)
    elif tool == "polars":
        pl.read_ndjson(old).reverse().write_ndjson(new)
    else:
        duckdb.execute("copy (from read_json($old) order by t desc) to $new (format json)", {"old": old, "new": new})
    assert_same_recording(new, parquet, expected, steps, space)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_packed_file_gives_the_same_steps(original, tmp_path, read_all, assert_same, suffix):
    old, expected = original["nested"]
    new = tmp_path / f"again.parquet.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(old, "again.parquet")
    else:
        new.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress(old.read_bytes()))
    assert_same(read_all(new), expected)
    shutil.copy(old, tmp_path / "again.parquet")
    assert_same(read_all(tmp_path), expected)


def test_a_zipped_folder_is_read_without_its_stray_files(original, tmp_path, read_all, assert_same):
    old, expected = original["image"]
    archive = shutil.make_archive(tmp_path / "all", "zip", old.parents[3])
    with zipfile.ZipFile(archive, "a") as more:
        more.writestr(f"__MACOSX/._{old.name}", b"junk")
        more.writestr("notes.txt", "junk")
    assert_same(read_all(archive), expected)


def test_a_tar_archive_is_named_as_one(original, tmp_path):
    with tarfile.open(path := tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(original["vector"][0], "a.parquet")
    with pytest.raises(StorageError, match="Untar"):
        next(read_recording(path))


def test_leaving_out_whole_episodes_changes_no_other(original, tmp_path):
    old, _ = original["image"]
    pd.read_parquet(old).query("eps_id % 2 == 1").to_parquet(new := tmp_path / "odd.parquet")
    assert_equal_values(episodes_of(new), {key: rows for key, rows in episodes_of(old).items() if key % 2})


def test_leaving_out_steps_is_reported_by_all_three_readers(original, steps, tmp_path, caplog):
    old, expected = original["vector"]
    pd.read_parquet(old).query("t != 2").to_parquet(new := tmp_path / "gaps.parquet")
    with pytest.warns(UserWarning, match="filtered out"):
        parts = list(read_recording(new, by_episode=True))
    assert sum(part.count for part in parts) == np.count_nonzero(expected["t"] != 2)
    assert all((np.diff(part["t"]) == 1).all() for part in parts)
    summary = describe_recording(new)
    assert "filtered out" in summary["warning"]
    assert summary["return_max"] == 0.25  # That of two steps: every longer episode lacks one.
    list(as_unrolls(new, steps().fragment(5)))
    assert "filtered out" in caplog.text


def test_shuffled_rows_without_ids_are_reported(original, steps, tmp_path, caplog):
    frame = pd.read_parquet(original["vector"][0]).drop(columns=["eps_id", "t"]).sample(frac=1, random_state=0)
    frame.to_parquet(new := tmp_path / "shuffled.parquet")
    with pytest.warns(UserWarning, match="out of order"):
        list(read_recording(new, by_episode=True))
    assert "out of order" in describe_recording(new)["warning"]
    list(as_unrolls(new, steps().fragment(5)))
    assert "out of order" in caplog.text


def test_repeated_rows_out_of_order_are_refused(original, tmp_path):
    frame = pd.read_parquet(original["vector"][0])
    pd.concat([frame, frame]).sort_values(["eps_id", "t"]).to_parquet(tmp_path / "twice.parquet")
    with pytest.raises(StorageError, match="repeated"):
        describe_recording(tmp_path)


def test_images_that_lost_their_shape_are_reported_and_still_fill_a_replay(original, steps, tmp_path):
    old, expected = original["image"]
    kept = [name for name in expected if name != "module_id"]
    pl.read_parquet(old).select(kept).to_pandas().to_parquet(new := tmp_path / "flat.parquet")
    with pytest.warns(UserWarning, match="flat rows of 105 bytes"):
        shown = SampleBatch.concat_samples(as_unrolls(new, steps("image").fragment(1)))
    np.testing.assert_array_equal(shown["obs"], steps("image").observe(np.rint(shown["action_logp"] * -9).astype(int)))


def test_binary_cells_that_lost_their_shape_come_as_rows_of_bytes(steps, tmp_path, read_all):
    source = steps("large image")
    with Recorder(tmp_path / "old") as recorder:
        recorder.write(source.fragment(2))
    pd.read_parquet(tmp_path / "old", columns=["obs", "rewards"]).to_parquet(new := tmp_path / "flat.parquet")
    with pytest.warns(UserWarning, match="flat rows of 5145 bytes"):
        np.testing.assert_array_equal(read_all(new)["obs"], source.expected()["obs"].reshape(6, -1), strict=True)


def test_binary_cells_that_a_tool_turned_into_text_are_refused(original, tmp_path, read_all):
    duckdb.sql(f"copy (from '{original['large nested'][0]}' limit 2) to '{tmp_path}/a.jsonl' (format json)")
    with pytest.raises(StorageError, match="'obs' does not hold rows of"):
        read_all(tmp_path)


@pytest.mark.parametrize("column", ["rewards", "action_logp", "actions", "t", "terminateds"])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_null_is_named_and_never_becomes_a_number(original, tmp_path, read_all, name, column):
    frame = pl.read_parquet(original["vector"][0])
    frame = frame.with_columns(pl.when(pl.col("t") != 3).then(pl.col(column)).alias(column))
    (frame.write_parquet if name == "a.parquet" else frame.write_ndjson)(tmp_path / name)
    with pytest.raises(StorageError, match=f"'{column}'.* null"):
        read_all(tmp_path)
    assert len(read_all(tmp_path, columns=["obs"])["obs"]) == 90


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_null_in_all_rows_of_one_batch_does_not_drop_the_column(tmp_path, read_all, name):
    frame = pl.DataFrame({"rewards": np.zeros(512), "action_logp": [None] * 256 + [0.5] * 256})
    frame.write_parquet(tmp_path / name, row_group_size=256) if "parq" in name else frame.write_ndjson(tmp_path / name)
    with pytest.raises(StorageError, match=r"'action_logp'.* null"):
        list(read_recording(tmp_path))


def test_null_inside_a_vector_is_named(tmp_path, read_all):
    frame = pl.DataFrame({"obs": [[0.5, None], [1.0, 2.0]], "rewards": [0.0, 1.0]})
    for name, write in (("a.parquet", frame.write_parquet), ("a.jsonl", frame.write_ndjson)):
        write(tmp_path / name)
        with pytest.raises(StorageError, match=r"'obs'.* null"):
            read_all(tmp_path / name)


@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_column_that_was_added_is_read(original, tmp_path, read_all, method):
    with Recorder(tmp_path / "old", write_method=method) as recorder:
        recorder.write(expected := original["vector"][1])
    (old,), new = tmp_path.glob("old/*/*/*/*"), tmp_path / "new"
    if method == "json":
        pd.read_json(old, lines=True).eval("bonus = t * 2").to_json(new, orient="records", lines=True)
    else:
        pq.write_table(pq.read_table(old).append_column("bonus", [expected["t"] * 2]), new)
    np.testing.assert_array_equal(read_all(new)["bonus"], expected["t"] * 2)


@pytest.mark.parametrize("orient", ["records", "columns"])
def test_json_that_is_not_in_lines_says_how_to_save_it(original, tmp_path, orient):
    pd.read_parquet(original["vector"][0]).to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(StorageError, match="lines=True"):
        next(read_recording(tmp_path))


def test_null_inside_a_nest_is_named_with_its_column(tmp_path, read_all):
    pd.DataFrame({"rewards": [0.0, 1.0], "more": [{"cost": 0.5}, {"cost": np.nan}]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(StorageError, match=r"'more/cost'.* null"):
        read_all(tmp_path)


@pytest.mark.parametrize("way", ["parquet", "parquet to json", "json"])
def test_the_gaps_in_info_are_nan_again_after_pandas(original, tmp_path, read_all, way):
    old, expected = original["vector"]
    cost = np.where(expected["t"] % 2, np.nan, 0.5).astype(np.float32)
    info = {"cost": cost, "deep": {"never": cost * np.nan, "pair": np.stack([cost, cost[::-1]], axis=1)}}
    with Recorder(tmp_path / "old", write_method=way.split()[0]) as recorder:
        recorder.write(expected | {"info": info})
    (recorded,), new = tmp_path.glob("old/*/*/*/*"), tmp_path / "new"
    frame = pd.read_json(recorded, lines=True) if way == "json" else pd.read_parquet(recorded)
    frame.to_parquet(new) if way == "parquet" else frame.to_json(new, orient="records", lines=True)
    with pytest.warns(UserWarning, match="'info' holds null.* read as NaN"):
        assert_equal_values(read_all(new)["info"], info)
        assert totals(new) == totals(old)


@pytest.mark.parametrize("value", [3, True, "text"])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_null_in_info_is_refused_where_nan_cannot_stand(tmp_path, read_all, name, value):
    frame = pl.DataFrame({"rewards": [0.0, 1.0], "info": [{"lives": value}, {"lives": None}]})
    (frame.write_parquet if name == "a.parquet" else frame.write_ndjson)(tmp_path / name)
    with pytest.raises(StorageError, match=r"'info.* null"):
        read_all(tmp_path)


def test_rewards_relabelled_in_sql_are_floats(original, tmp_path, read_all):
    old, expected = original["vector"]
    relabelled = duckdb.from_parquet(str(old)).select("* replace (if(terminateds, 1.0, -0.3) as rewards)")
    relabelled.to_parquet(str(tmp_path / "a.parquet"))
    assert "decimal" in str(pq.read_schema(tmp_path / "a.parquet").field("rewards").type)
    rewards = np.where(expected["terminateds"], 1.0, -0.3)
    np.testing.assert_array_equal(read_all(tmp_path)["rewards"], rewards, strict=True)


@pytest.mark.parametrize("column", ["terminateds", "rewards", "t"])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_text_in_the_place_of_a_flag_or_a_number_is_named(original, tmp_path, read_all, name, column):
    frame = pl.read_parquet(original["vector"][0]).cast({column: pl.String})
    (frame.write_parquet if name == "a.parquet" else frame.write_ndjson)(tmp_path / name)
    with pytest.raises(StorageError, match=f"'{column}' holds the text"):
        read_all(tmp_path)


@pytest.mark.parametrize("kind", ["csv", "feather"])
def test_a_table_in_another_format_is_told_which_formats_are_read(original, tmp_path, kind):
    getattr(pd.read_parquet(original["vector"][0]), f"to_{kind}")(path := tmp_path / f"a.{kind}")
    with pytest.raises(StorageError, match="A recording is Parquet, or JSON Lines"):
        next(read_recording(path))


def test_episodes_without_rewards_are_counted_and_have_no_return(original, tmp_path):
    old, _ = original["vector"]
    pd.read_parquet(old).drop(columns="rewards").to_parquet(new := tmp_path / "a.parquet")
    assert totals(new) == [*totals(old)[:2], None, None, None]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda frame: frame.query("not terminateds and not truncateds"), "last steps were filtered out"),
        (lambda frame: frame.drop(columns=["terminateds", "truncateds"]), "90 steps have no terminateds"),
        (lambda frame: frame.drop(columns="t").sample(frac=1, random_state=0), "may be of parts"),
    ],
    ids=["last steps", "end flags", "t"],
)
def test_inspect_says_why_its_episodes_are_not_those_played(original, tmp_path, edit, cause):
    edit(pd.read_parquet(original["vector"][0])).to_parquet(tmp_path / "a.parquet")
    assert cause in describe_recording(tmp_path)["warning"]


def test_episodes_that_nothing_tells_apart_are_refused(original, tmp_path):
    pd.read_parquet(original["vector"][0], columns=["obs", "actions"]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(StorageError, match="nothing tells its episodes apart"):
        next(read_recording(tmp_path, by_episode=True))
