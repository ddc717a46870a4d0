"""Paths and URLs as users type them."""

import os
import re
from pathlib import Path

from rollmill.pipeline.errors import InputError

BEST_SUFFIX = ":best"
"""After a run folder, it names that run's best policy. It is no file, so any copy has it too."""

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_WITH_CREDENTIALS = re.compile(r"://[^/]*:.*@|\?")


def expanded(path: str | Path) -> Path:
    """As in a shell, `~nobody` stays a plain name. pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def split_best(path: str | Path) -> tuple[str, str]:
    """`RUN:best` as its two parts. Any other path, or one that exists as it is, has no suffix."""
    text = str(path)
    run = text.removesuffix(BEST_SUFFIX)
    is_named = run not in (text, "") and not os.path.lexists(expanded(text))
    return (run, BEST_SUFFIX) if is_named else (text, "")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def mirror_url(text: str) -> str:
    """Its one spelling. No message repeats the text, which may hold a key."""
    if not text.strip():
        raise InputError("A mirror is a URL such as s3://BUCKET/NAME, or a folder.")
    if not (match := _URL.match(text)) and "://" not in text:
        return f"file://{expanded(text).resolve()}"
    if _WITH_CREDENTIALS.search(text):
        raise InputError(
            "A mirror's URL is stored, so it may hold no password and no `?`. Give credentials "
            "in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if not match or "::" in text or match[1].lower() in ("http", "https", "hf"):
        raise InputError(
            "A mirror is a plain URL of a store, such as s3://BUCKET/NAME. An S3 server's "
            "address goes in AWS_ENDPOINT_URL, and `rollmill publish` writes to the Hub."
        )
    if not (place := text[match.end() :].rstrip("/")):
        raise InputError(f"{text} names no place: add a bucket or a folder.")
    protocol = match[1].lower()
    return mirror_url(place) if protocol == "file" else f"{protocol}://{place}"
