import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from rollmill.pipeline.errors import InputError

CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: easy-train.csv}, {split: test, path: easy-test.csv}]
- config_name: hard
  data_files: hard.csv
---
"""
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
FILES = {"a" * 40: b'{"prompt": "new"}\n', "b" * 40: b'{"prompt": "old"}\n'}


def test_a_dataset_folder_gives_a_config_and_split(tmp_path, write, read, fields, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = write("sums/README.md", CARD).parent
    for name in ("easy-train", "easy-test", "hard"):
        write(f"sums/{name}.csv", f"id,prompt,answer\n007,{name},None\n")

    [row] = read(folder, config="easy", split="test")
    assert row.fields == {"id": "007", "prompt": "easy-test", "answer": "None"}
    assert row.where == f"{folder}, split test, row 1"
    assert fields(folder, config="hard")[0]["prompt"] == "hard"
    with pytest.raises(InputError, match=r"several splits.*train, test"):
        read(folder, config="easy")
    with pytest.raises(InputError, match="no split 'dev'"):
        read(folder, config="easy", split="dev")
    with pytest.raises(InputError, match=r"'easy', 'hard'"):
        read(folder, split="test")


class MockHub(BaseHTTPRequestHandler):
    """Serves me/sums, which has one file and two commits."""

    def do_GET(self):
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["api", "datasets", "me", "sums"]:
                self.reply({"id": "me/sums", "sha": COMMITS["main"]})
            case ["api", "datasets", "me", "sums", "revision", name]:
                commit = COMMITS.get(name, name)
                found = commit in FILES
                self.reply({"id": "me/sums", "sha": commit}) if found else self.fail("Revision")
            case ["api", "datasets", "me", "sums", "tree" | "paths-info", commit]:
                entry = {"type": "file", "path": "train.jsonl", "size": len(FILES[commit])}
                self.reply([entry | {"oid": commit}])
            case ["datasets", "me", "sums", "resolve", commit, "train.jsonl"]:
                self.reply(FILES[commit])
            case path:
                self.fail("Entry" if "sums" in path else "Repo")

    do_HEAD = do_GET

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET() if b"train.jsonl" in asked else self.reply([])

    def fail(self, missing):
        self.reply({}, 404, {"X-Error-Code": f"{missing}NotFound"})

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


# The Hub's libraries read their address once, on import, so this needs a process of its own.
READ_EACH = """
import json, sys
from rollmill.pipeline.inputs.rows import InputError, Source, fingerprint, read_rows
for source in map(Source.model_validate, json.loads(sys.argv[1])):
    try:
        print(json.dumps([list(read_rows(source, lambda row: row.fields)), fingerprint(source)]))
    except InputError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_a_hub_dataset_is_streamed_at_its_revision(tmp_path):
    sources = [
        "me/sums",
        {"path": "hf://datasets/me/sums", "revision": "main"},
        {"path": "me/sums", "revision": "v1"},
        {"path": "me/sums", "revision": "v9"},
        "me/gone",
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        command = [sys.executable, "-c", READ_EACH, json.dumps(sources)]
        try:
            output = subprocess.check_output(command, env=environment, cwd=tmp_path, timeout=120)
        finally:
            server.shutdown()
    bare, main, old, no_revision, no_dataset = map(json.loads, output.splitlines())
    assert bare[0] == [{"prompt": "new"}], bare
    assert bare == main
    assert old[0] == [{"prompt": "old"}]
    assert old[1] != main[1]
    assert no_revision == "me/sums has no revision 'v9'."
    assert "neither a local path nor a Hub dataset" in no_dataset
