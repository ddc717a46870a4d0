"""Which side a task is on, and an order of tasks that never repeats itself."""

import hashlib
from collections.abc import Hashable
from functools import lru_cache

from rollmill.pipeline.envs.task import Split
from rollmill.pipeline.hashing import stable_hash


def split_of(content: str, eval_share: float) -> Split:
    """Depends on the content alone, so that no seed can move a held-out task into training."""
    digest = hashlib.blake2b(content.encode(errors="replace"), digest_size=4).digest()
    return "eval" if int.from_bytes(digest) < eval_share * 2**32 else "train"


def shuffled_position(index: int, size: int, *seed: Hashable) -> int:
    """Visits every position below `size` once in each pass, in a new order each pass.

    A Feistel network gives the place of one index without holding a shuffled list.
    """
    number_of_pass, position = divmod(index, size)
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    rounds = _round_functions(half_bits, *seed, number_of_pass)
    while True:
        left, right = divmod(position, 1 << half_bits)
        for mixed in rounds:
            left, right = right, left ^ mixed[right]
        position = left << half_bits | right
        if position < size:
            return position


class _RoundFunction(dict[int, int]):
    """A random function of half a position, which remembers its values."""

    def __init__(self, key: bytes, number: int, bits: int) -> None:
        self._key, self._number, self._bits = key, bytes([number]), bits

    def __missing__(self, half: int) -> int:
        mixed = hashlib.blake2b(self._number + half.to_bytes(8), key=self._key, digest_size=8)
        return self.setdefault(half, int.from_bytes(mixed.digest()) % (1 << self._bits))


@lru_cache(maxsize=32, typed=True)
def _round_functions(half_bits: int, *seed: Hashable) -> list[_RoundFunction]:
    key = bytes.fromhex(stable_hash(*seed))
    return [_RoundFunction(key, number, half_bits) for number in range(4)]
