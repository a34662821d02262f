"""A checksum for spilled states. CRC-32 over all their bytes would nearly double the time of a swap."""

import json
import zlib
from collections.abc import Mapping

import numpy as np

from headrace.core.chunks import as_bytes
from headrace.core.nest import Array

_ROW_WORDS = 2048
_ROW_BYTES = 8 * _ROW_WORDS


def sums_of(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    """A CRC-32, in which the sums of its rows and columns of 64-bit words stand for most of a large array.

    Damage that left both kinds of sum as they were would have to change four words or more, in step.
    """
    forms = {key: (array.dtype.str, array.shape) for key, array in arrays.items()}
    crc = zlib.crc32(json.dumps([metadata, forms], sort_keys=True).encode())
    for key in sorted(arrays):
        data = as_bytes(arrays[key])
        if whole := len(data) // _ROW_BYTES * _ROW_BYTES:
            words = data[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
            crc = zlib.crc32(words.sum(axis=0).data, zlib.crc32(words.sum(axis=1).data, crc))
        crc = zlib.crc32(data[whole:].data, crc)
    return f"{crc:08x}"
