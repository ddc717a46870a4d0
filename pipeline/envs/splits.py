"""Which side a task is on, and an order of tasks that never repeats itself."""

import hashlib

from rollmill.pipeline.envs.task import Split
from rollmill.pipeline.hashing import stable_hash


def split_of(content: str, eval_share: float) -> Split:
    """Depends on the content alone, so that no seed can move a held-out task into training."""
    digest = hashlib.blake2b(content.encode(errors="replace"), digest_size=4).digest()
    return "eval" if int.from_bytes(digest) < eval_share * 2**32 else "train"


def shuffled_position(index: int, size: int, *seed: object) -> int:
    """Visits every position below `size` once in each pass, in a new order each pass.

    A Feistel network gives the place of one index without holding a shuffled list.
    """
    number_of_pass, position = divmod(index, size)
    key = bytes.fromhex(stable_hash(*seed, number_of_pass))
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & half_mask
        for turn in range(4):
            mixed = hashlib.blake2b(bytes([turn]) + right.to_bytes(8), key=key, digest_size=8)
            left, right = right, left ^ (int.from_bytes(mixed.digest()) & half_mask)
        position = left << half_bits | right
        if position < size:
            return position
