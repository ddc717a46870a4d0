"""A text with a row's columns filled in, as in `Summarise: {text}`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rollmill.pipeline.envs.columns.cells import as_text
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import column_key, list_names
from rollmill.pipeline.inputs.records import is_blank
from rollmill.pipeline.inputs.rows import BadRowError, Row

# A name has a letter or a digit and opens with no quote, which leaves out JSON. `\boxed{answer}`
# asks for a form, and must not be given the column of that name.
_NAME = re.compile(r"""(?<!\\boxed)\{(?![ \t]*["'])(?=[^{}\n]*\w)([^{}\n]+)\}""")
_BRACE = re.compile(r"[{}]")
_HOW_TO_ESCAPE = "For a brace that is text, write {{ or }}."


class Template:
    """`{name}` is a column and nothing else: there are no attributes, indices or formats."""

    def __init__(self, text: str, setting: str) -> None:
        self._setting = setting
        self._texts, self.names = _parse(text, setting)

    def render(self, row: Row) -> str:
        parts = [self._texts[0]]
        for name, text in zip(self.names, self._texts[1:], strict=True):
            parts += (_cell_text(self._cell(row, name)), text)
        return "".join(parts)

    def refuse_an_empty_row(self, row: Row) -> None:
        if all(is_blank(self._cell(row, name)) for name in self.names):
            names = list_names(dict.fromkeys(self.names))
            raise BadRowError(f"it has nothing in {names}, so there is nothing to ask about")

    def _cell(self, row: Row, name: str) -> Any:
        if name in row.fields:
            return row.quote(name)
        if (column := row.column(name)) is not None:
            return row.quote(column)
        keys = {column_key(name), column_key(row.columns.get(name, name))}
        # JSON lines may leave out a key where a table has an empty cell.
        if keys.isdisjoint(map(column_key, row.fields)):
            in_file = row.tally(_column_names)
            if keys.isdisjoint(map(column_key, in_file)):
                raise InputError(
                    f"{self._setting} names the column {name!r}, which "
                    f"{row.source.path if row.source else 'the file'} lacks. "
                    f"It has: {list_names(in_file)}. {_HOW_TO_ESCAPE}"
                )
        return None


def _parse(text: str, setting: str) -> tuple[list[str], list[str]]:
    """The names, and the texts before, between and after them."""
    texts, names = [""], []
    at = depth = 0  # inside braces that are text, such as JSON's, `}}` closes two of them
    while brace := _BRACE.search(text, at):
        texts[-1] += text[at : brace.start()]
        at, mark = brace.end(), brace[0]
        if not depth and text.startswith(mark, at):
            at += 1
        elif name := _NAME.match(text, brace.start()):
            names.append(name[1].strip())
            texts.append("")
            at, mark = name.end(), ""
        elif (depth := depth + (1 if mark == "{" else -1)) < 0:
            break
        texts[-1] += mark
    if depth:
        raise InputError(
            f"{setting} has a {'{' if depth > 0 else '}'} without its partner. {_HOW_TO_ESCAPE}"
        )
    texts[-1] += text[at:]
    return texts, names


def _cell_text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else as_text(value)


def _column_names(row: Row) -> Iterator[str]:
    return iter(row.fields)
