import pytest

from rollmill.pipeline.inputs.rows import read_rows
from rollmill.pipeline.inputs.source import Source

EXPECTED = ("id", "prompt", "answer", "messages")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read():
    """Reads a path into rows. Giving a list as `skipped` turns skipping on."""

    def read(path, *, expected=EXPECTED, skipped=None, purpose=None, **options):
        source = Source(path=str(path), skip_bad_rows=skipped is not None, **options)
        on_skip = None if skipped is None else skipped.append
        how = {"expected": expected, "on_skip": on_skip, "purpose": purpose}
        return list(read_rows(source, lambda row: row, **how))

    return read


@pytest.fixture
def fields(read):
    return lambda path, **options: [row.fields for row in read(path, **options)]
