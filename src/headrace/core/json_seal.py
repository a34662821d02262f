"""A checksum inside JSON text, which lapses when another program parses the text and writes it again.

It is the last member of an object, spelled with a space before its key and none after. No JSON writer spells a member
so. Where that spelling stands, the text is therefore either as it was written or damaged.
"""

import re

# Under any key, so that damage to the key does not make it lapse.
_SEAL = re.compile(rb', ".{5}":"(.{8})("\}+)', re.DOTALL)
_LONGEST = 24


def seal(crc: int) -> bytes:
    """The member, to stand before the closing braces."""
    return b', "crc32":"%08x"' % crc


def split(text: bytes) -> tuple[bytes, bytes] | None:
    """The text without its seal, and the seal. None if it does not end in one."""
    if not (found := _SEAL.search(text, max(len(text) - _LONGEST, 0))) or found.end() != len(text):
        return None
    return text[: found.start()] + found[2][1:], text[found.start() : found.start(2) + 1]
