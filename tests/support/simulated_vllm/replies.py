"""What the simulated model answers.

A reply is an opening token, lower-case letters, and a stop token. Its prompt and its opening token
decide its length, so any server that is given a part of it ends it at the same place. The ids are
those of `tiny_models.make_tokenizer`, and any larger vocabulary has them too.
"""

import math
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

LONGEST = 1 << 17
_OPENING, _LETTERS = range(94, 188), range(64, 90)
_rng = np.random.default_rng(0)
_FACTORS = _rng.integers(1 << 62, size=LONGEST) * 2 + 1
_TEXT = _rng.integers(_LETTERS.start, _LETTERS.stop, size=8 * LONGEST)


def prefix_hashes(tokens, salt=0):
    """One for each length, from 1. The sums wrap around."""
    return ((np.asarray(tokens) + 1) * _FACTORS[: len(tokens)]).cumsum() ^ np.int64(salt)


def logprob_of(policy=None):
    """Of every token sampled with the policy in this folder, by its name. Exact in float32."""
    return -1 - zlib.crc32(Path(policy).name.encode()) % 2**20 / 2**20 if policy else -0.5


@dataclass(frozen=True)
class Lengths:
    """Log-normal, with a sigma of 0.8 in all. The replies to one prompt share `task_sigma`."""

    median: float = 3000
    task_sigma: float = 0.6
    reply_sigma: float = 0.53
    longest: int = 15_360

    def of(self, task, opening):
        spread = self.task_sigma * random.Random(task).gauss()
        spread += self.reply_sigma * random.Random(f"{task} {opening}").gauss()
        return max(2, min(self.longest, round(self.median * math.exp(spread))))


@dataclass(frozen=True)
class Reply:
    task: int
    opening: int
    prompt_length: int
    """Without any part of the reply."""
    length: int

    @classmethod
    def to(cls, prompt, lengths, seed):
        """The one that `prompt`, an array, ends amid, or else a new one. No seed is greedy."""
        others = np.flatnonzero((prompt < _LETTERS.start) | (prompt >= _LETTERS.stop))
        start = int(others[-1]) if len(others) else 0
        is_begun = start > 0 and int(prompt[start]) in _OPENING
        start = start if is_begun else len(prompt)
        task = int(prefix_hashes(prompt[:start])[-1])
        opening = int(prompt[start]) if is_begun else _OPENING[_mix(task, seed) % len(_OPENING)]
        return cls(task, opening, start, lengths.of(task, opening))

    def continued(self, prompt, most, stop, seed):
        """The next tokens, and whether they end it. Without a `stop` token it never ends."""
        done = len(prompt) - self.prompt_length
        left = math.inf if stop is None else max(1, self.length - done)
        first = _mix(self.task, self.opening, seed) % (len(_TEXT) - LONGEST) + done
        tokens = _TEXT[first : first + min(most, left)].copy()
        if not done:
            tokens[0] = self.opening
        if left <= most:
            tokens[-1] = stop
        return tokens, left <= most


def _mix(*values):
    return zlib.crc32(repr(values).encode())
