"""Loads what a recipe names as `file.py`, `file.py:name` or `package.module:name`."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256


def split_reference(reference: str) -> tuple[str, str | None]:
    place, colon, name = reference.rpartition(":")
    return (place, name) if colon and name.isidentifier() else (reference, None)


def is_user_code(reference: str) -> bool:
    return reference.endswith(".py") or split_reference(reference)[1] is not None


def short_name(reference: str) -> str:
    """For columns and reward parts, which should hold no local path."""
    place, name = split_reference(reference)
    return name or (Path(place).stem if place.endswith(".py") else place)


def code_hash(reference: str) -> str:
    """A file's content, so that a run can tell an edited scorer from a moved one."""
    place, name = split_reference(reference)
    return f"{file_sha256(Path(place))}:{name}" if place.endswith(".py") else reference


def load(reference: str) -> Any:
    """The named object, or the module if none is named."""
    place, name = split_reference(reference)
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"There is no file {place}.")
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {place}: {describe_failure(error)}") from error
    if name is not None and not hasattr(module, name):
        raise InputError(f"{place} has nothing named {name}.")
    return module if name is None else getattr(module, name)


def describe_failure(error: BaseException) -> str:
    """The exception, and the line that raised it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "importlib" not in f.filename]
    while isinstance(error, SystemExit) and frames and frames[-1].name == "exit":
        frames.pop()  # a library's wrapper of `sys.exit`, such as that of Weights & Biases
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where * (not isinstance(error, SyntaxError))}"


def _run_file(path: Path) -> ModuleType:
    name = f"_rollmill_user_{file_sha256(path)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:  # for the modules beside it
            sys.path.append(str(path.parent))
        try:
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def has_own(env: object, *methods: str) -> bool:
    """Whether it has one of these from outside rollmill."""
    own = (kind for kind in type(env).mro() if not kind.__module__.startswith("rollmill."))
    return any(vars(kind).keys() & methods for kind in own)
