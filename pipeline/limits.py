"""The largest input that is accepted, far above real use. docs/input-files.md lists these."""

from collections.abc import Iterable

RESPONSE_BYTES = 1 << 29
REPLY_CHARS = 1 << 23

ROW_CHARS = 1 << 29
ROW_NESTING = 200
WORKBOOK_BYTES = 1 << 32
SHEET_CELLS = 1 << 28

RECIPE_BYTES = 1 << 22
RECIPE_VALUES = 250_000
RECIPE_NESTING = 50
RECIPE_PARENTS = 50


def row_too_large() -> str:
    return f"it is larger than the limit for a row, {ROW_CHARS:,} characters"


def row_too_deep(subject: str = "it") -> str:
    return f"{subject} is nested too deeply: the limit is {ROW_NESTING} levels"


def reply_fault(reply: str) -> str | None:
    if len(reply) <= REPLY_CHARS:
        return None
    return f"the reply has {len(reply):,} characters, and the limit is {REPLY_CHARS:,}"


def is_deeper(value: object, levels: int) -> bool:
    """Whether lists and objects lie more than `levels` within each other. It does not recurse."""
    items: Iterable[object] = [value]
    for _ in range(levels + 1):
        # By identity, so that a part which is used many times is looked at once.
        holders = {id(item): item for item in items if isinstance(item, (dict, list, tuple))}
        if not holders:
            return False
        items = (
            item
            for holder in holders.values()
            for item in (holder.values() if isinstance(holder, dict) else holder)
        )
    return True
