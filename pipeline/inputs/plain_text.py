"""Plain text: one prompt a line."""

from collections.abc import Iterator

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.lines import numbered_lines
from rollmill.pipeline.inputs.records import PLAIN_COLUMN, DataFile, Record, Unreadable
from rollmill.pipeline.inputs.text_files import DAMAGE_CAUSE, DAMAGE_MARK, open_text

_LONGEST_HEADER = 1 << 22


def read_plain_text(file: DataFile) -> Iterator[Record | Unreadable]:
    with open_text(file) as text:
        for number, line in numbered_lines(text):
            where = f"{file.name}, line {number}"
            if line is None:
                yield Unreadable(limits.row_too_large(), where)
            elif DAMAGE_MARK in line:
                yield Unreadable(DAMAGE_CAUSE, where)
            elif prompt := line.strip():
                yield Record({PLAIN_COLUMN: prompt}, where)


def has_table_header(file: DataFile, known: KnownColumns) -> bool:
    """Excel saves tab-separated tables as .txt."""
    with open_text(file) as text:
        pieces = iter(lambda: text.readline(_LONGEST_HEADER), "")
        first = next(filter(str.strip, pieces), "").replace('"', "")
    if "\t" in first:
        return known.count_in(first.split("\t")) > 0
    return any(known.count_in(first.split(delimiter)) > 1 for delimiter in ",;")
