import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headrace import Recorder, read_recording
from headrace.core.errors import StorageError
from tests.fuzz.files import footer_start

FIXTURES = Path(__file__).parents[2] / "fixtures"
NAMES = ["steps.parquet", "episodes.parquet", "steps.jsonl", "episodes.jsonl"]


@pytest.mark.parametrize("name", NAMES)
def test_version_1_with_checksums_stays_readable(read_all, assert_same, name):
    found, expected = (read_all(FIXTURES / folder / name) for folder in ("recording_v1_sealed", "recording_v1"))
    assert_same(found, expected, any_order=name.startswith("episodes"))


@pytest.mark.parametrize("folder", ["recording_v1_sealed", "recording_v2"])
def test_a_flip_anywhere_in_a_parquet_file_is_refused(tmp_path, folder):
    data = (FIXTURES / folder / "episodes.parquet").read_bytes()
    checksums = footer_start(data) - 16
    for place in [*range(0, len(data), 13), *range(checksums, checksums + 16), *range(len(data) - 8, len(data))]:
        (tmp_path / "a.parquet").write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        with pytest.raises(StorageError, match=r"a\.parquet"):
            next(read_recording(tmp_path))


def test_no_row_comes_from_json_lines_whose_last_line_is_damaged(tmp_path):
    with Recorder(tmp_path, write_method="json") as recorder:
        recorder.write({"rewards": np.arange(1000) + 0.5})
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"999.5", b"989.5"))
    with pytest.raises(StorageError, match="checksum"):
        next(read_recording(path))


@pytest.mark.parametrize("other", ["recording_v1", "recording_v1_sealed", "recording_v2"])
def test_json_lines_may_be_joined_and_have_other_line_ends(tmp_path, read_all, assert_same, other):
    paths = [FIXTURES / folder / "steps.jsonl" for folder in ("recording_v2", other) * 2]
    text = "\n".join(path.read_text() for path in paths)
    (tmp_path / "a.jsonl").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same([dict(batch) for batch in read_recording(tmp_path)], list(map(read_all, paths)))


@pytest.mark.parametrize("kwargs", [{}, {"sort_keys": False, "ensure_ascii": False, "separators": (" , ", " : ")}])
def test_the_checksum_of_json_lines_is_of_their_values_in_any_order_and_spelling(tmp_path, read_all, kwargs):
    with Recorder(tmp_path, write_method="json", write_method_kwargs=kwargs) as recorder:
        recorder.write({"rewards": np.array([0.5, 1.5, 2.5], np.float32), "word": ["é"] * 3})
    (path,) = tmp_path.rglob("*.jsonl")
    lines = [json.dumps(dict(reversed(json.loads(line).items()))) for line in path.read_bytes().splitlines()]
    path.write_text("\n".join(lines[::-1]))
    np.testing.assert_array_equal(read_all(path)["rewards"], np.array([2.5, 1.5, 0.5], np.float32), strict=True)
    path.write_text("\n".join(lines[::-1]).replace("1.5", "1.25"))
    with pytest.raises(StorageError, match="checksum fails"):
        read_all(path)


def test_a_header_is_found_behind_lines_that_have_none_of_our_columns(tmp_path, read_all):
    rewards = np.array([0.5, 1.5, 2.5], np.float32)
    with Recorder(tmp_path, write_method="json", to_rows=lambda rows: {"rewards": rows["rewards"]}) as recorder:
        recorder.write({"rewards": rewards})
    (path,) = tmp_path.rglob("*.jsonl")
    path.write_text("\n".join(path.read_text().splitlines()[::-1]))
    np.testing.assert_array_equal(read_all(path)["rewards"], rewards[::-1], strict=True)


def test_json_lines_that_lack_rows_are_refused_with_a_cure_that_works(tmp_path, read_all):
    records = list(map(json.loads, (FIXTURES / "recording_v2/steps.jsonl").read_text().splitlines()[:5]))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(StorageError, match=r'5 of its 21 rows.*"crc32".*"rows"'):
        read_all(tmp_path)
    records[0]["_headrace"]["rows"] = 5
    del records[0]["_headrace"]["crc32"]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_all(tmp_path)["t"].tolist() == [record["t"] for record in records]


@pytest.mark.parametrize(
    ("old", "new"), [("_headrace", "_headracd"), ('"<U14"', '"<i4"'), ('"|u1"', '"|U1"'), ('"steps"', '"stepr"')]
)
def test_a_damaged_header_of_version_1_is_refused(tmp_path, old, new):
    (tmp_path / "a.jsonl").write_text((FIXTURES / "recording_v1/steps.jsonl").read_text().replace(old, new, 1))
    with pytest.raises(StorageError):
        list(read_recording(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\x16\x2a\x26", b"\x16\x0a\x26", "5 rows, where its footer says 21"),  # The row group's count of rows.
        (b"eps_id", b"eps_ie", "schemas differ"),
        (b'"rows": 21', b'"rows": 22', "two copies of its header"),
    ],
)
def test_a_footer_without_a_checksum_is_compared_with_itself(tmp_path, old, new, cause):
    data = (FIXTURES / "recording_v1/steps.parquet").read_bytes()
    place = data.rindex(old) if old.startswith(b"\x16") else data.index(old)
    (tmp_path / "a.parquet").write_bytes(data[:place] + new + data[place + len(old) :])
    with pytest.raises(StorageError, match=cause):
        next(read_recording(tmp_path))


@pytest.mark.parametrize(("before", "bit"), [(6, 0), *((2, bit) for bit in range(8))])
def test_no_flip_makes_pyarrow_skip_the_header_of_version_1(tmp_path, before, bit):
    data = bytearray((FIXTURES / "recording_v1/steps.parquet").read_bytes())
    data[data.index(b"\x18\x08headrace") - before] ^= 1 << bit  # In the type or number of a field.
    (tmp_path / "a.parquet").write_bytes(data)
    with pytest.raises(StorageError, match="damaged"):
        next(read_recording(tmp_path))


def with_pandas(old, new):
    if old.suffix == ".parquet":
        return pd.read_parquet(old).iloc[:5].to_parquet(new)
    return pd.read_json(old, lines=True).iloc[:5].to_json(new, orient="records", lines=True)


def with_duckdb(old, new):
    duckdb.sql(f"copy (from '{old}' limit 5) to '{new}' (format {'parquet' if old.suffix == '.parquet' else 'json'})")


def with_the_plain_library(old, new):
    if old.suffix == ".parquet":
        return pq.write_table(pq.read_table(old).slice(0, 5), new)
    return new.write_text("\n".join(json.dumps(json.loads(line)) for line in old.read_text().splitlines()))


@pytest.mark.filterwarnings("ignore:obs has flat rows")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", ["recording_v1_sealed", "recording_v2"])
@pytest.mark.parametrize("save_again", [with_pandas, with_duckdb, with_the_plain_library])
def test_rows_that_another_tool_saved_again_are_not_damaged(tmp_path, read_all, name, folder, save_again):
    save_again(old := FIXTURES / folder / name, tmp_path / name)
    found, expected = read_all(tmp_path), read_all(old)
    assert found.keys() == expected.keys() and len(found["t"]) >= 5
    for column in ("eps_id", "t", "actions", "rewards"):
        np.testing.assert_array_equal(found[column], expected[column][: len(found["t"])], strict=True)
