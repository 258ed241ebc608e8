"""As much of the Hugging Face hub as its clients need to read a repository, on the loopback interface."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

API = re.compile(r"/api/(?:models/|(datasets/))(\w+/\w+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"/((?:datasets/)?\w+/\w+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.refs = {}, {}

    def push(self, repository, files, *tags):
        """Move main to a new commit, and return that. A data set's name starts with datasets/."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.files[commit] = files
        self.refs |= {(repository, name): commit for name in ("main", commit, *tags)}
        return commit


def _oid(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api, file = API.fullmatch(path), FILE.fullmatch(path)
        ref = ((api[1] or "") + api[2], api[4] or "main") if api else file and (file[1], file[2])
        if not (commit := self.server.refs.get(ref)):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files[commit]
        if api and api[3] in (None, "revision"):
            return self._send(200, json.dumps({"id": api[2], "sha": commit}).encode())
        if api:
            folders = {name[: end.start()] for name in files for end in re.finditer("/", name)}
            every = [{"type": "file", "path": n, "size": len(files[n]), "oid": _oid(files[n])} for n in files]
            every += [{"type": "directory", "path": name, "oid": commit} for name in sorted(folders)]
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths")
            below = re.escape(api[5] and api[5] + "/") + (".+" if "recursive=true" in self.path.lower() else "[^/]+")
            found = [own for own in every if (own["path"] in asked if asked else re.fullmatch(below, own["path"]))]
            if not api[5] or api[5] in folders:
                return self._send(200, json.dumps(found).encode())
        if api or file[3] not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content, span = files[file[3]], re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {"X-Repo-Commit": commit, "ETag": _oid(content)}
        if span:
            return self._send(206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers)
        return self._send(200, content, headers)

    do_HEAD = do_POST = do_GET

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only host that the libraries can find, with caches of its own."""
    datasets, constants = pytest.importorskip("datasets"), pytest.importorskip("huggingface_hub.constants")
    look_up, others = socket.getaddrinfo, []

    def loopback_only(host, *rest, **options):
        if host == "127.0.0.1":
            return look_up(host, *rest, **options)
        others.append(host)
        raise socket.gaierror

    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        for module in (constants, datasets.config):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert not others
