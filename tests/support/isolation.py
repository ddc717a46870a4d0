"""Undoes what a test did to its process, so that no result depends on which tests ran before."""

import logging
import os
import signal
import sys
from contextlib import ExitStack, chdir, contextmanager
from functools import lru_cache

from support.paths import ROOT

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGALRM)


@contextmanager
def isolated(temp):
    """`temp` is the folder under which tests write users' files."""
    with ExitStack() as undo:
        undo.enter_context(chdir("."))
        undo.callback(_restore_environment, dict(os.environ))
        undo.enter_context(_logging_restored())
        undo.enter_context(_users_modules_removed(temp))
        for number in _SIGNALS:
            undo.callback(_restore_signal, number, signal.getsignal(number))
        undo.callback(_close_hub_client)
        yield


def _restore_environment(before):
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


def _restore_signal(number, handler):
    if signal.getsignal(number) != handler:
        signal.signal(number, handler)


def _close_hub_client():
    if hub := sys.modules.get("huggingface_hub"):
        hub.close_session()


def _loggers():
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(one for one in named if isinstance(one, logging.Logger))]


@contextmanager
def _logging_restored():
    """A library that a test is the first to import keeps its own loggers' settings.

    It loses its stream handlers, which hold that test's captured stream, soon to be closed.
    """
    before = {
        one: (one.level, one.propagate, one.disabled, one.handlers[:], one.filters[:])
        for one in _loggers()
    }
    yield
    for logger in _loggers():
        if logger not in before:
            streams = logging.StreamHandler
            logger.handlers = [one for one in logger.handlers if not isinstance(one, streams)]
            if not logger.name.startswith("rollmill"):
                continue
        saved = before.get(logger, (logging.NOTSET, True, False, [], []))
        level, logger.propagate, logger.disabled, logger.handlers, logger.filters = saved
        if logger.level != level:
            logger.setLevel(level)


def _module_names():
    """There are thousands, and most tests import none: an import changes the count or the last."""
    return _names_with(len(sys.modules), next(reversed(sys.modules)))


@lru_cache(maxsize=1)
def _names_with(count, last):
    return frozenset(sys.modules)


@contextmanager
def _users_modules_removed(temp):
    paths, modules = sys.path[:], _module_names()
    yield
    # Some libraries add a folder of their own when they are imported.
    sys.path[:] = paths + [
        one for one in sys.path if one not in paths and one.startswith(sys.prefix)
    ]
    folders = (str(temp), str(ROOT / "examples"))
    now = _module_names()
    for name in () if now is modules else now - modules:
        fields = getattr(sys.modules[name], "__dict__", {})  # a lazy module would load itself
        place = f"{fields.get('__file__')} {fields.get('__path__')}"
        if name.startswith("_rollmill_user") or any(folder in place for folder in folders):
            del sys.modules[name]
