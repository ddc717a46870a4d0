import shutil

import pytest

from support.runs import SHORT, read


@pytest.fixture(scope="session")
def default_run(tmp_path_factory):
    """It exists once a test has sampled it."""
    return tmp_path_factory.mktemp("sampled") / "run"


@pytest.fixture
def sample(cli, counter, default_run):
    def run(*arguments, out="data"):
        if not arguments and default_run.exists():
            shutil.copytree(default_run, out)
            return read(out)
        cli("generate", *SHORT, "--model", counter, "--groups", 12, "--out", out, *arguments)
        if not arguments:
            shutil.copytree(out, default_run)
        return read(out)

    return run


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs a command, and presses Ctrl-C at the nth call of a function."""

    def run(owner, name, nth, *arguments):
        calls, real = [], getattr(owner, name)

        def counted(*given):
            calls.append(None)
            if len(calls) == nth:
                raise KeyboardInterrupt
            return real(*given)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, counted)
            cli(*arguments, code=1)

    return run
