"""The file that a PolicyMap's states go to when their policies leave memory."""

import bisect
import os
import tempfile
import weakref
import zlib
from typing import NamedTuple

from headrace.core.errors import ClosedError, OptionTypeError, StorageError
from headrace.core.files import local_path
from headrace.core.nest import Nest
from headrace.policies.storage.state_file import decode_state, encode_state


class FreeSpace:
    """Knows which ranges of a file are unused, so that the file stays about as large as what it holds."""

    def __init__(self) -> None:
        self.end = 0
        """Nothing is in use from here on."""
        self._gaps: list[range] = []
        """In order, and no two of them adjacent."""

    def take(self, size: int) -> range:
        """The start of the first gap that is large enough, or else new space at the end."""
        for index, gap in enumerate(self._gaps):
            if len(gap) > size:
                self._gaps[index] = gap[size:]
                return gap[:size]
            if len(gap) == size:
                return self._gaps.pop(index)
        self.end += size
        return range(self.end - size, self.end)

    def give_back(self, place: range) -> None:
        index = bisect.bisect(self._gaps, place.start, key=lambda gap: gap.start)
        if index < len(self._gaps) and self._gaps[index].start == place.stop:
            place = range(place.start, self._gaps.pop(index).stop)
        if index > 0 and self._gaps[index - 1].stop == place.start:
            index -= 1
            place = range(self._gaps.pop(index).start, place.stop)
        if place.stop == self.end:
            self.end = place.start
        else:
            self._gaps.insert(index, place)


class Block(NamedTuple):
    """One state in a SpillFile."""

    place: range
    checksum: int


class SpillFile:
    """A file without a name in `folder`. The system frees it when it is closed, however its process ends."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise OptionTypeError(f"path must be the path of a folder, not {folder!r}.")
        try:
            self._folder = local_path(tempfile.gettempdir() if folder is None else folder, "a PolicyMap's folder")
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise StorageError(f"The PolicyMap cannot make its file under path={folder!r}: {error}") from error
        self._space = FreeSpace()
        self._pid = os.getpid()
        self.close = weakref.finalize(self, self._file.close)

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def write(self, state: Nest, what: str) -> Block:
        """It does not fsync, since the file is of no use after a crash."""
        if os.getpid() != self._pid:
            raise ClosedError(
                f"This PolicyMap's file belongs to process {self._pid}, so a forked child cannot spill to it. Use "
                "state_of() there, or give the child a checkpoint from save_policies()."
            )
        data = encode_state(state, what)
        block = Block(self._space.take(len(data)), zlib.crc32(data))
        try:
            self._write_at(block.place.start, memoryview(data))
        except OSError as error:
            self.free(block)
            raise StorageError(f"{what} could not be written to {self._folder}: {error}") from error
        return block

    def _write_at(self, offset: int, data: memoryview) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._file.fileno(), data[written:], offset + written)

    def read(self, block: Block, what: str) -> Nest:
        """The arrays are new and writable."""
        data = b""
        try:
            while len(data) < len(block.place):  # One call reads 2 GiB at most.
                rest = block.place[len(data) :]
                more = os.pread(self._file.fileno(), len(rest), rest.start)
                if not more:
                    raise StorageError(f"{what} is truncated on the disk of {self._folder}.")
                data += more
        except OSError as error:
            raise StorageError(f"{what} could not be read from {self._folder}: {error}") from error
        if zlib.crc32(data) != block.checksum:
            raise StorageError(f"{what} was damaged on the disk of {self._folder}: its checksum fails.")
        return decode_state(data)

    def free(self, block: Block | None) -> None:
        """A forked child leaves the file to its parent."""
        if block is None or os.getpid() != self._pid:
            return
        self._space.give_back(block.place)
        if self._space.end <= block.place.start:
            self._file.truncate(self._space.end)
