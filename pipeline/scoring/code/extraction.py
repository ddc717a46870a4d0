"""Finds the program in a reply."""

import re
from collections.abc import Iterable, Iterator

from rollmill.pipeline.scoring.code.suites import CallSuite, PythonSuite, StdinSuite, Suite
from rollmill.pipeline.scoring.verdict import after_thinking

_PYTHON_LABEL = re.compile(r"(py(thon|py)?[\d.]*\b.*)?", re.IGNORECASE)
_NOT_CODE = re.compile(r"^[ \t]*(?:#|>>>|\.\.\. |\$ ).*", re.MULTILINE)
_READS = re.compile(
    r"(?<![\w.])input\(|= ?input\b|(?<!['\"])sys\.stdin\b(?! ?= )|\bstdin\.|import stdin\b"
    r"|/dev/stdin|\bfileinput\b|\b(?:open|read|FileIO)\(0\b"
)
_FAKES_INPUT = re.compile(r"\bstdin ?= ?(?:io\.)?StringIO\((?!.{0,40}\bread)")
_WRITES = re.compile(r"\bprint\b|\bstdout\b|\bwrite(?:lines)?\b")
_DEFINES = re.compile(r"^[ \t]*(?:def|class|import|from) ", re.MULTILINE)
_RETURNS = re.compile(r"(?:^|:)[ \t]*(?:return|yield)\b", re.MULTILINE)
_PROXIED = re.compile(r"""__proxy__\(['"].{0,200}?\b(\w+)['"]\)""")


def last_program(reply: str, suite: Suite | None = None) -> str | None:
    """The last Python block after the thinking that has the form which the tests need.

    So sample output and usage examples are passed over. The choice never depends on a test's
    result: a reply gets one attempt.
    """
    blocks = _blocks(after_thinking(reply) or "")
    programs = [code for label, code in blocks if _PYTHON_LABEL.fullmatch(label) and code.strip()]
    if len(programs) < 2:
        return programs[0] if programs else None
    codes = [_NOT_CODE.sub("", program) for program in programs]
    for marks in (*_signs(codes, suite), map(_DEFINES.search, codes)):
        if marked := [program for program, mark in zip(programs, marks, strict=True) if mark]:
            return marked[-1]
    return programs[-1]


def _signs(codes: list[str], suite: Suite | None) -> Iterator[Iterable[object]]:
    """Which blocks have each sign of being the solution. The surest sign is first."""
    match suite:
        case StdinSuite():
            yield (_is_script(code) for code in codes)
            yield map(_WRITES.search, codes)
        case CallSuite():
            yield map(_function_named([suite.function]).search, codes)
        case PythonSuite():
            names = [*suite.names, *(n for case in suite.cases for n in _PROXIED.findall(case))]
            function = _function_named(names)
            yield _whole_or_body(codes, function) if suite.stub else map(function.search, codes)
            named_class = re.compile(rf"^class (?:{'|'.join(map(re.escape, names))})\b", re.M)
            yield map(named_class.search, codes)


def _is_script(code: str) -> bool:
    return bool(_READS.search(code) and _WRITES.search(code) and not _FAKES_INPUT.search(code))


def _function_named(names: list[str]) -> re.Pattern[str]:
    name = f"(?:{'|'.join(map(re.escape, names))})"
    return re.compile(rf"^[ \t]*(?:async )?def +{name}\b|^{name} *=(?!=)", re.MULTILINE)


def _whole_or_body(codes: list[str], function: re.Pattern[str]) -> Iterator[bool]:
    """Lines that are only quoted from the solution before them are no new body."""
    solution: set[str] = set()
    for code in codes:
        lines = {line.strip() for line in code.split("\n")}
        is_whole = bool(function.search(code))
        continues = code.lstrip("\n")[:1].isspace() or not re.search(r"^(def|class) ", code, re.M)
        is_body = continues and bool(_RETURNS.search(code))
        if counts := is_whole or (is_body and not lines <= solution):
            solution = lines if is_whole else set()
        yield counts


def _blocks(text: str) -> list[tuple[str, str]]:
    blocks: list[tuple[str, list[str]]] = []
    fence, indent = "", 0
    for line in text.replace("\r\n", "\n").split("\n"):
        if not fence:
            if ("```" in line or line.lstrip().startswith("~~~")) and (found := _opening(line)):
                fence, indent, label = found
                blocks.append((label, []))
            continue
        code = line[min(indent, _indent_of(line)) :]
        if code.rstrip().endswith(fence) and _closes(code, fence[0]):
            code, fence = code.rstrip().rstrip(fence[0]), ""
        blocks[-1][1].append(code)
    return [(label, "\n".join(lines).rstrip() + "\n") for label, lines in blocks]


def _opening(line: str) -> tuple[str, int, str] | None:
    """The fence, its indentation and its label."""
    mark = "~" if line.lstrip().startswith("~~~") else "`"
    before, _, rest = line.partition(mark * 3)
    label = rest.lstrip(mark)
    if "`" in label or (before.strip() and len(label.split()) > 1):  # Only a mention.
        return None
    return mark * (3 + len(rest) - len(label)), _indent_of(line), label.strip()


def _closes(line: str, mark: str) -> bool:
    """A fence alone and deeply indented is part of a docstring."""
    code = line.rstrip().rstrip(mark)
    return _indent_of(line) < 4 if not code.strip() else mark == "`" and "```" not in code


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
