"""Reads what `rollmill publish` wrote, and alters the runs that it is given."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.hashing import file_sha256


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def texts_of(folder):
    """Every decoded value of each file, with Parquet's own metadata."""
    texts = {}
    for name, content in files_of(folder).items():
        if name.endswith(".parquet"):
            file = pq.ParquetFile(pa.BufferReader(content))
            own = [file.read().to_pylist(), file.metadata.to_dict(), file.metadata.metadata]
            texts[name] = repr(own)
        else:
            texts[name] = content.decode(errors="replace")
    return texts


def places_of(words, folder):
    return [(w, name) for name, text in texts_of(folder).items() for w in words if str(w) in text]


def alter(run, table, change):
    for file in Path(run, table).rglob("*.parquet"):
        old = pq.read_table(file)
        rows = [row | (change(row) or {}) for row in old.to_pylist()]
        schema = old.schema.with_metadata({"written_to": str(file.absolute())})
        pq.write_table(pa.Table.from_pylist(rows, schema), file)
        manifest = json.loads(Path(run, "manifest.json").read_text())
        entry = manifest["files"][file.relative_to(run).as_posix()]
        entry.update(bytes=file.stat().st_size, sha256=file_sha256(file))
        Path(run, "manifest.json").write_text(json.dumps(manifest))


def alter_json(file, change):
    content = json.loads(Path(file).read_text())
    change(content)
    Path(file).write_text(json.dumps(content))


def load(folder, config):
    import datasets

    return datasets.load_dataset(str(folder), config, cache_dir="datasets-cache")
