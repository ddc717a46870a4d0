"""A loopback stand-in for the Hub's routes that read a dataset, serving one folder."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class DatasetHub(ThreadingHTTPServer):
    """It has `me/data`, and counts the bytes of files that it sends."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.sent = Path(folder).absolute(), 0
        self.head = COMMIT
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._earlier = {}

    def push(self, commit, folder):
        """The head becomes this folder. Earlier commits keep their files."""
        self._earlier[self.head] = self.folder
        self.head, self.folder = commit, Path(folder).absolute()

    def folder_at(self, revision):
        return self._earlier.get(revision, self.folder)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, folder_at = urlsplit(self.path), self.server.folder_at
        match unquote(url.path).strip("/").split("/"):
            case ["api", "datasets", "me", "data"]:
                self._json({"id": "me/data", "sha": self.server.head})
            case ["api", "datasets", "me", "data", "revision", name]:
                self._json({"id": "me/data", "sha": self.server.head if name == "main" else name})
            case ["api", "datasets", "me", "data", "tree", revision, *inside]:
                folder = folder_at(revision)
                deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
                paths = folder.joinpath(*inside).glob("**/*" if deep else "*")
                self._json([self._entry(folder, path) for path in paths])
            case ["api", "datasets", "me", "data", "paths-info", revision]:
                folder = folder_at(revision)
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                paths = (folder / name for name in asked["paths"])
                self._json([self._entry(folder, path) for path in paths if path.exists()])
            case ["datasets", "me", "data", "resolve", revision, *inside]:
                if (path := folder_at(revision).joinpath(*inside)).is_file():
                    self._file(path.read_bytes())
                else:
                    self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            case _:
                self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def _entry(self, folder, path):
        name = path.relative_to(folder).as_posix()
        kind = "directory" if path.is_dir() else "file"
        oid = hashlib.sha1(name.encode()).hexdigest()
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": oid}

    def _file(self, content):
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(asked[1]) : int(asked[2]) + 1]
        self.server.sent += len(content)
        self._send(206 if asked else 200, content, {})

    def _json(self, content):
        self._send(200, json.dumps(content).encode(), {})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
