"""A loopback Hub that takes commits, written from the source of the huggingface_hub client.

It speaks LFS and not Xet. Every commit keeps its files, so a test can see what was ever visible.
"""

import base64
import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN, READ_ONLY_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34
BREAK, LOSE_ANSWER = "break the connection", "do it, then break the connection"

_LFS = (".parquet", ".safetensors")
_API = re.compile(r"/api/(dataset|model)s/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
_BATCH = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)\.git/info/lfs/objects/(batch)()()")


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()] = files


class WritableHub(ThreadingHTTPServer):
    """`fault(method, path)` may return BREAK, LOSE_ANSWER, or a status and its headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.objects, self.uploads = {}, {}, []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def create(self, name, files=None, *, kind="dataset", private=True):
        repository = self.repositories[kind, name] = Repository(private)
        repository.commit({".gitattributes": b"*.parquet filter=lfs\n", **(files or {})})
        return repository


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, size = unquote(url.path), int(self.headers.get("Content-Length", 0))
        self.query, fault = parse_qs(url.query), self.server.fault(self.command, path)
        self.body = self.rfile.read(size // 2 if fault == BREAK else size)
        if isinstance(fault, tuple):
            return self._send(fault[0], {"error": "scripted"}, fault[1])
        answer = None if fault == BREAK else self._answer(path)
        return self.connection.shutdown(socket.SHUT_RDWR) if fault else self._send(*answer)

    do_HEAD = do_POST = do_PUT = do_GET

    def _answer(self, path):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.command == "PUT":  # a signed address, which takes no token
            oid = hashlib.sha256(self.body).hexdigest()
            assert path == f"/storage/{oid}"
            self.server.objects[oid] = self.body
            self.server.uploads.append(oid)
            return 200, b""
        if token not in ("", TOKEN, READ_ONLY_TOKEN):
            return _error(401, "Invalid credentials in Authorization header")
        if path == "/api/validate-yaml":
            return self._validate()
        if self.command == "POST" and "/paths-info/" not in path and token != TOKEN:
            return _error(403, "You have read access but not the required permissions")
        if path == "/api/repos/create":
            return self._create()
        found = _API.fullmatch(path) or _FILE.fullmatch(path) or _BATCH.fullmatch(path)
        kind, self.name, route, revision, inside = found.groups() if found else [None] * 5
        self.repository = self.server.repositories.get((kind or "model", self.name))
        if self.repository is None or (self.repository.private and not token):
            return _error(404 if token else 401, "Repository not found", "RepoNotFound")
        self.commit = self.repository.head if revision in (None, "", "main") else revision
        if (files := self.repository.commits.get(self.commit)) is None:
            return _error(404, "Invalid rev id", "RevisionNotFound")
        return getattr(self, f"_{route or 'revision'}".replace("-", "_"))(files, inside)

    def _validate(self):
        stated = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if stated.get("license", "mit") not in ("mit", "apache-2.0", "cc-by-4.0"):
            return 400, {"errors": [{"message": '"license" must be one of [mit, ...]'}]}
        return 200, {"errors": [], "warnings": []}

    def _create(self):
        asked = json.loads(self.body)
        kind, name = asked.get("type", "model"), f"{asked['organization']}/{asked['name']}"
        url = {"url": f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"}
        if (kind, name) in self.server.repositories:
            return 409, url
        self.server.create(name, kind=kind, private=asked.get("visibility") == "private")
        return 200, url

    def _revision(self, files, _):
        about = {"id": self.name, "sha": self.commit, "private": self.repository.private}
        return 200, about | {"siblings": [{"rfilename": name} for name in files]}

    def _tree(self, files, inside):
        prefix, entries = f"{inside}/".lstrip("/"), _entries(files)
        if inside and inside not in entries:
            return _error(404, "Entry not found", "EntryNotFound")
        deep = self.query.get("recursive", [""])[0].lower() == "true"
        below = (name for name in entries if name.startswith(prefix))
        return 200, [entries[name] for name in below if deep or "/" not in name[len(prefix) :]]

    def _paths_info(self, files, _):
        asked = parse_qs(self.body.decode())["paths"]
        return 200, [entry for name, entry in _entries(files).items() if name in asked]

    def _resolve(self, files, name):
        if name not in files:
            return _error(404, "Entry not found", "EntryNotFound")
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{_oid(name, files[name])}"'}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, files[name][int(asked[1]) : int(asked[2]) + 1], headers
        return 200, files[name], headers

    def _preupload(self, files, _):
        def mode(name):
            known = {"oid": _oid(name, files[name])} if name in files else {}
            way = "lfs" if name.endswith(_LFS) else "regular"
            return {"path": name, "uploadMode": way, "shouldIgnore": False, **known}

        return 200, {"files": [mode(file["path"]) for file in json.loads(self.body)["files"]]}

    def _batch(self, *_):
        objects = json.loads(self.body)["objects"]
        for asked in objects:
            if asked["oid"] not in self.server.objects:
                href = f"{self.server.url}/storage/{asked['oid']}?signature=s"
                asked["actions"] = {"upload": {"href": href}}
        return 200, {"transfer": "basic", "objects": objects}

    def _commit(self, files, _):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != self.commit:
                    return _error(412, "A commit has happened since")
                case "file", {"path": name, "content": content}:
                    files[name] = base64.b64decode(content)
                case "lfsFile", {"path": name, "oid": oid}:
                    files[name] = self.server.objects[oid]
                case "deletedFile", {"path": name}:
                    del files[name]
        self.repository.commit(files)
        url = f"{self.server.url}/{self.name}/commit/{self.repository.head}"
        return 200, {"commitUrl": url, "commitOid": self.repository.head}

    def _send(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _error(status, message, code=""):
    return status, {"error": message}, {"X-Error-Message": message, "X-Error-Code": code}


def _oid(name, content):
    if name.endswith(_LFS):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _entries(files):
    entries = {}
    for name, content in files.items():
        for slash in re.finditer("/", name):
            folder = name[: slash.start()]
            entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40}
        oid = _oid(name, content)
        entries[name] = {"type": "file", "path": name, "size": len(content), "oid": oid}
    return entries
