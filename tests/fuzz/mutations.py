"""Seeded ways to spoil bytes, and nests of plain values."""

NUMBERS = [0, 1, -1, 2, 7, 255, 4096, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, 2**64, 10**30]
DTYPES = ["|O", "<U999999999", "<U0", "|S0", "<f2", ">i8", "|V8", "|b1", "<M8[s]", "(2,2)f4", "i4,i4", "f4,(", "T"]
ODD = [None, True, 0.5, float("nan"), float("inf"), "", "x", "\0", [], [[]], {}, {"x": 1}, [None], [2**40, 2**40]]


def flip(rng, data, start=0, stop=None):
    """One bit."""
    changed = bytearray(data)
    changed[rng.randrange(start, stop or len(data))] ^= 1 << rng.randrange(8)
    return bytes(changed)


def damage(rng, data):
    """What disks and networks do. A third of it falls near an end, where formats keep their bookkeeping."""
    size = len(data)
    place = rng.choice([rng.randrange(size)] * 4 + [rng.randrange(min(size, 600)), ~rng.randrange(min(size, 600))])
    place, length = place % size, rng.choice([1, 1, 2, 4, 16, 512])
    before, hit, after = data[:place], data[place : place + length], data[place + length :]
    other = rng.randrange(size)
    ways = [
        lambda: flip(rng, data, place, place + 1),
        lambda: flip(rng, flip(rng, data)),
        lambda: before + rng.choice([b"\0", b"\xff", b"\x7f"]) * len(hit) + after,
        lambda: before + rng.randbytes(len(hit)) + after,
        lambda: before + data[other : other + len(hit)] + after,
        lambda: before + after,
        lambda: before + hit + hit + after,
        lambda: before,
    ]
    return rng.choices(ways, [5, 1, 2, 2, 1, 1, 1, 0.5])[0]()


def garble(rng, data):
    """Damage upon damage."""
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        data = data and damage(rng, data)
    return data


def mutate(rng, value):
    """A copy in which one value is another, or gone, or stands twice. Checksums would keep damage from getting here."""
    if isinstance(value, dict | list | tuple) and value and rng.random() < 0.93:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        place, chance = rng.randrange(len(items)), rng.random()
        key, item = items[place]
        changed = [] if chance < 0.04 else [(key, item)] * 2 if chance < 0.07 else [(key, mutate(rng, item))]
        items[place : place + 1] = changed
        return dict(items) if isinstance(value, dict) else type(value)(item for _, item in items)
    if rng.random() < 0.25:
        return rng.choice(ODD)
    if isinstance(value, bytes):
        return garble(rng, value)
    if isinstance(value, str) and value:
        return rng.choice([garble(rng, value.encode()).decode("latin-1"), rng.choice(DTYPES)])
    return rng.choice([*NUMBERS, *([value + 1, value - 1, 2 * value] * 3 if isinstance(value, int) else [])])
