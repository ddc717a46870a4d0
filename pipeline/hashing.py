"""Hashes that are the same on every machine and in every release: ids and seeds depend on it."""

import hashlib
import json
from pathlib import Path

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def stable_hash(*parts: object) -> str:
    """16 bytes, in hex, of any JSON-compatible values."""
    text = _ENCODER.encode(parts)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def stable_seed(*parts: object) -> int:
    """A 62-bit number, so that a small offset still fits a signed 64-bit seed."""
    return int(stable_hash(*parts)[:16], 16) >> 2


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
