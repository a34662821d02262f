import json
from io import BytesIO
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headrace import Recorder, read_recording
from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.replay.recordings.parquet import fields as f
from headrace.replay.recordings.parquet import thrift
from headrace.replay.recordings.parquet.seal import split_footer

FIXTURES = Path(__file__).parents[2] / "fixtures"
NAMES = ["steps.parquet", "episodes.parquet", "steps.jsonl", "episodes.jsonl"]


@pytest.mark.parametrize("name", NAMES)
def test_sealed_files_stay_readable(read_all, assert_same, name):
    found, expected = (read_all(FIXTURES / folder / name) for folder in ("recording_v1_sealed", "recording_v1"))
    assert_same(found, expected, any_order=name.startswith("episodes"))


def test_a_flip_anywhere_in_a_sealed_parquet_file_is_refused(tmp_path):
    data = (FIXTURES / "recording_v1_sealed/episodes.parquet").read_bytes()
    seal = len(split_footer(memoryview(data))[0]) - 16
    for place in [*range(0, len(data), 13), *range(seal, seal + 16), *range(len(data) - 8, len(data))]:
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


def test_sealed_json_lines_may_be_joined_and_have_other_line_ends(tmp_path, read_all, assert_same):
    paths = [FIXTURES / folder / "steps.jsonl" for folder in ("recording_v1_sealed", "recording_v1") * 2]
    text = "\n".join(path.read_text() for path in paths)
    (tmp_path / "a.jsonl").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert_same(read_all(tmp_path), nest.concatenate(list(map(read_all, paths))))


@pytest.mark.parametrize(
    ("old", "new"), [("_headrace", "_headracd"), ('"<U14"', '"<U04"'), ('"|u1"', '"|U1"'), ('"steps"', '"stepr"')]
)
def test_a_damaged_header_of_the_first_release_is_refused(tmp_path, old, new):
    (tmp_path / "a.jsonl").write_text((FIXTURES / "recording_v1/steps.jsonl").read_text().replace(old, new, 1))
    with pytest.raises(StorageError):
        list(read_recording(tmp_path))


def chunk(footer, column):
    return footer[f.ROW_GROUPS][1][1][0][f.COLUMNS][1][1][column][f.METADATA][1]


def swap_in_the_flags_neighbour(footer):
    names = [column[f.METADATA][1][f.PATH][1][1] for column in footer[f.ROW_GROUPS][1][1][0][f.COLUMNS][1][1]]
    ours, theirs = (chunk(footer, names.index([name])) for name in (b"terminateds", b"truncateds"))
    ours.update({field: theirs[field] for field in (f.DATA_OFFSET, f.SIZE, f.RAW_SIZE)})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda footer: footer[f.ROW_GROUPS][1][1][0].update({f.GROUP_ROWS: (thrift.I64, 5)}), "values for 5 rows"),
        (lambda footer: footer[f.ROW_GROUPS][1][1].clear(), "0 rows, and the file 21"),
        (lambda footer: footer[f.SCHEMA][1][1][1].update({f.NAME: (thrift.BINARY, b"eps_ie")}), "two names"),
        (lambda footer: chunk(footer, 0).update({f.TYPE: (thrift.I32, 5)}), "two types"),
        (swap_in_the_flags_neighbour, "the same bytes"),
    ],
)
def test_a_footer_of_the_first_release_is_compared_with_itself(tmp_path, change, cause):
    body, footer = split_footer(memoryview((FIXTURES / "recording_v1/steps.parquet").read_bytes()))
    change(fields := thrift.load(BytesIO(footer)))
    footer = thrift.dump(fields)
    (tmp_path / "a.parquet").write_bytes(b"".join([body, footer, len(footer).to_bytes(4, "little"), b"PAR1"]))
    with pytest.raises(StorageError, match=cause):
        next(read_recording(tmp_path))


@pytest.mark.parametrize(("before", "bit"), [(6, 0), *((2, bit) for bit in range(8))])
def test_no_flip_makes_pyarrow_skip_the_header_of_the_first_release(tmp_path, before, bit):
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
    return new.write_text("\n".join(json.dumps(json.loads(line)) for line in old.read_text().splitlines()[:5]))


@pytest.mark.filterwarnings("ignore:obs has flat rows")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("save_again", [with_pandas, with_duckdb, with_the_plain_library])
def test_rows_that_another_tool_saved_again_are_not_damaged(tmp_path, read_all, name, save_again):
    save_again(old := FIXTURES / "recording_v1_sealed" / name, tmp_path / name)
    found, expected = read_all(tmp_path), read_all(old)
    assert found.keys() == expected.keys() and len(found["t"]) >= 5
    for column in ("eps_id", "t", "actions", "rewards"):
        np.testing.assert_array_equal(found[column], expected[column][: len(found["t"])], strict=True)
