"""Keeps a spreadsheet from running a CSV file's text as a formula, in a way that can be undone."""

import re

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
# As people write numbers, such as -1.234,5 and -5%, and the dash that stands for none.
_NUMBER = re.compile(r"-|[-+]?[.,]?[0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?%?")


def escaped(text: str) -> str:
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescaped(text: str) -> str:
    return text[1:] if text[:1] == "'" and escaped(text[1:]) == text else text
