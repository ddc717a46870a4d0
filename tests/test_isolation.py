"""What `support.isolation` undoes after every test."""

import logging
import os
import signal
import sys
from pathlib import Path

from rollmill.pipeline.envs.user_code import load
from support.isolation import isolated


def test_logging_is_restored_and_no_handler_keeps_a_captured_stream(tmp_path):
    before = logging.root.level, logging.root.handlers[:]
    with isolated(tmp_path):
        logging.basicConfig(level=logging.DEBUG, force=True)
        library = logging.getLogger(f"library_of_{tmp_path.name}")
        library.addHandler(logging.StreamHandler())
    assert (logging.root.level, logging.root.handlers) == before
    assert not library.handlers


def test_variables_signal_handlers_and_the_working_folder_are_restored(tmp_path):
    before = dict(os.environ), signal.getsignal(signal.SIGTERM), Path.cwd()
    with isolated(tmp_path):
        os.environ.update(ADDED="1", DO_NOT_TRACK="changed")
        del os.environ["PATH"]
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.chdir(tmp_path)
    assert (os.environ, signal.getsignal(signal.SIGTERM), Path.cwd()) == before


def test_a_users_modules_do_not_hide_the_next_users_of_the_same_name(tmp_path):
    paths = sys.path[:]
    for user in ("first", "second"):
        (tmp_path / user / "helpers").mkdir(parents=True)
        (tmp_path / user / "helpers/names.py").write_text(f"NAME = {user!r}")
        (tmp_path / user / "own.py").write_text("from helpers.names import NAME")
        with isolated(tmp_path):
            assert load(f"{tmp_path / user}/own.py:NAME") == user
    assert sys.path == paths
