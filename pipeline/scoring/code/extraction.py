"""Finds the program in a reply."""

import re

from rollmill.pipeline.scoring.thinking import after_thinking

_PYTHON_LABEL = re.compile(r"(py(thon|py)?[\d.]*\b.*)?", re.IGNORECASE)


def last_program(reply: str) -> str | None:
    """The last fenced block after the thinking that is not labelled as another language."""
    blocks = _blocks(after_thinking(reply) or "")
    programs = [code for label, code in blocks if _PYTHON_LABEL.fullmatch(label) and code.strip()]
    return programs[-1] if programs else None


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
