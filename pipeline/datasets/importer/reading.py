"""Streams a source's lines, each read as the kind that its keys say."""

import logging
from collections import Counter
from collections.abc import Iterator

from rollmill.pipeline.datasets.importer import groups, letter_dumps
from rollmill.pipeline.datasets.importer.decoder import Decoder
from rollmill.pipeline.datasets.importer.lines import Line
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.reader import read_raw_rows
from rollmill.pipeline.inputs.records import RawRow, UnreadableRow
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.inputs.source import Source

log = logging.getLogger(__name__)

_SKIPS_SHOWN = 5


def read_lines(
    source: Source,
    decoder: Decoder | None,
    correct_from: float | None,
    skip_bad: bool,
    counts: Counter[str],
) -> Iterator[Line]:
    """At least one, or else an InputError."""
    any_usable = False
    for record in read_raw_rows(source, KnownColumns([*groups.COLUMNS, *letter_dumps.COLUMNS])):
        try:
            line = _read(record, decoder, correct_from)
        except BadRowError as refusal:
            problem = f"{record.where}: {refusal}."
            if not skip_bad:
                advice = "Nothing was imported. Fix the line, or give --skip-bad-lines."
                raise InputError(f"{problem} {advice}") from None
            counts["skipped_lines"] += 1
            if counts["skipped_lines"] <= _SKIPS_SHOWN:
                log.warning("Skipped %s", problem)
        else:
            any_usable = True
            yield line
    if not any_usable:
        raise InputError(f"{source.path} has no line that can be imported.")


def _read(
    record: RawRow | UnreadableRow, decoder: Decoder | None, correct_from: float | None
) -> Line:
    if isinstance(record, UnreadableRow):
        raise BadRowError(record.cause)
    row = Row(record.fields, record.where)
    if row.get("tokens") is not None:
        return groups.read_group(row, decoder, correct_from)
    if row.get("rollouts") is not None:
        return letter_dumps.read_dump(row)
    raise BadRowError(
        "it has neither the `tokens` of an Atropos group nor the `rollouts` of a letter-counting "
        f"dump, but {list_names(row.fields) or 'nothing'} (`rollmill score` reads plain prompts "
        "and completions)"
    )
