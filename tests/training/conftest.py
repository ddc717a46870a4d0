import pytest

from support.runs import SHORT, read


@pytest.fixture
def sample(cli, counter):
    def run(*arguments, out="data"):
        cli("generate", *SHORT, "--model", counter, "--groups", 12, "--out", out, *arguments)
        return read(out)

    return run
