"""No file runs code through an Arrow extension type, whoever has registered it."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import read_recording
from headrace.core.errors import StorageError

OBJECTS, TENSORS = "ray.data.arrow_pickled_object", "ray.data.arrow_tensor_v2"


def typed(name, storage, extension, metadata=b""):
    return pa.field(name, storage, metadata={"ARROW:extension:name": extension, "ARROW:extension:metadata": metadata})


def write(path, field, cell, schema_metadata=None):
    schema = pa.schema([("rewards", pa.float32()), field], metadata=schema_metadata)
    pq.write_table(pa.table([[1.0], [cell]], schema=schema), path)
    return path


def placed(field, cell):
    """The field on its own, and below each kind of nest."""
    yield field, cell
    yield pa.field(field.name, pa.struct([field])), {field.name: cell}
    yield pa.field(field.name, pa.list_(field)), [cell]
    yield pa.field(field.name, pa.map_(pa.string(), field)), [("key", cell)]


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_registered_type_is_never_built(tmp_path):
    built = []

    class Watched(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "tests.watched")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            built.append(serialized)
            return cls()

    fields = list(placed(typed("obs", pa.int64(), "tests.watched"), 7))[:3]
    paths = [write(tmp_path / f"{index}.parquet", *pair) for index, pair in enumerate(fields)]
    pa.register_extension_type(Watched())
    try:
        plain, nested, listed = (batch["obs"] for batch in read_recording(paths))
        assert (plain.tolist(), nested["obs"].tolist(), listed.tolist()) == ([7], [7], [[7]])
        assert not built
        pq.read_schema(paths[1])
        assert built
    finally:
        pa.unregister_extension_type("tests.watched")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["ray.data, headrace", "headrace.replay.recordings.reader, ray.data"])
def test_rays_types_unpickle_nothing(tmp_path, imports):
    pytest.importorskip("pandas")
    marker = pickle.dumps(Marker(tmp_path / "ran"))
    folder = tmp_path / "files"
    folder.mkdir()
    for name in ("obs", "infos", "item"):
        cells = [(typed(name, pa.large_binary(), OBJECTS), marker)]
        cells.append((typed(name, pa.large_list(pa.int8()), TENSORS, marker), [1]))
        cells.append((typed(name, pa.list_(pa.int8()), "ray.data.arrow_tensor", marker), [1]))
        cells.append((typed(name, pa.int8(), "arrow.py_extension_type", marker), 1))
        ragged = pa.struct([("data", pa.large_list(pa.int8())), ("shape", pa.list_(pa.int64()))])
        cells.append((typed(name, ragged, "ray.data.arrow_variable_shaped_tensor", marker), {"data": [], "shape": []}))
        for index, (field, cell) in enumerate(pair for found in cells for pair in placed(*found)):
            write(folder / f"{name}-{index}.parquet", field, cell, field.metadata)
    program = f"""
import {imports}, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        list(headrace.read_recording(path))
        print("read")
    except headrace.HeadraceError:
        print("refused")
"""
    result = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True, timeout=120)
    assert not (tmp_path / "ran").exists()
    assert len(result.stdout.split()) == 60 and "read" in result.stdout.split(), result.stderr


@pytest.mark.parametrize(
    ("extension", "metadata", "expected"),
    [
        (TENSORS, b"[2, 3]", [[0, 1, 2], [3, 4, 5]]),
        (TENSORS, pickle.dumps((2, 3)), [[0, 1, 2], [3, 4, 5]]),
        ("arrow.fixed_shape_tensor", b'{"shape": [2, 3]}', [[0, 1, 2], [3, 4, 5]]),
        ("arrow.fixed_shape_tensor", b'{"shape": [2, 3], "permutation": [1, 0]}', [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_tensors_still_have_their_shapes(tmp_path, extension, metadata, expected):
    tensor = typed("eye", pa.list_(pa.int8(), 6), extension, metadata)
    path = write(tmp_path / "a.parquet", pa.field("obs", pa.struct([tensor])), {"eye": range(6)})
    np.testing.assert_array_equal(next(read_recording(path))["obs"]["eye"], np.array([expected], np.int8), strict=True)


def test_a_column_of_pickles_is_refused_unless_it_is_left_out(tmp_path):
    path = write(tmp_path / "a.parquet", typed("notes", pa.large_binary(), OBJECTS), pickle.dumps({}))
    with pytest.raises(StorageError, match="'notes' holds pickled objects"):
        next(read_recording(path))
    assert next(read_recording(path, columns=["rewards"]))["rewards"].tolist() == [1]


@pytest.mark.parametrize("limit", [True, False])
def test_a_time_limit_is_found_in_pickled_infos(tmp_path, limit):
    info = pickle.dumps({"lives": 2, "TimeLimit.truncated": limit})
    rows = next(read_recording(write(tmp_path / "a.parquet", typed("infos", pa.large_binary(), OBJECTS), info)))
    assert bool(rows.get("truncateds", False)) == limit
