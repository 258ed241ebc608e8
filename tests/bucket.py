"""A stand-in for Google Cloud Storage on loopback: the part of its JSON API that gcsfs and TensorStore use.

As in a real bucket, objects are whole: none can be appended to or locked, and there are no folders.
"""

import importlib
import itertools
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

MISSING = 404, {"error": {"code": 404, "message": "No such object"}}


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations = {}, {}
        self.clock, self.lock = itertools.count(1), threading.Lock()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def environment(self):
        """Sends both libraries here, and keeps them from looking for credentials or for Google's other services."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_ROOT": self.address,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # gcsfs drops requests that it no longer needs
            super().handle_error(request, address)

    def facts(self, name):
        size, generation = str(len(self.objects[name])), str(self.generations[name])
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        return {"kind": "storage#object", "name": name, "size": size, "generation": generation} | times

    def store(self, name, data):
        self.objects[name], self.generations[name] = data, next(self.clock)
        return 200, self.facts(name)

    def listing(self, prefix="", delimiter=None, startOffset="", endOffset="\U0010ffff", **ignored):
        names = [name for name in sorted(self.objects) if name.startswith(prefix) and startOffset <= name < endOffset]
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deeper})
        items = [self.facts(name) for name in names if name not in deeper]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, self.extra = urlsplit(self.path), {}
        with self.server.lock:
            status, answer = self.answer(url.path, dict(parse_qsl(url.query)), body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def answer(self, path, query, body):
        bucket = self.server
        if not (match := re.search(r"/b/bucket(/o)?(?:/([^/]+))?(?:/(?:rewriteTo/b/bucket|moveTo)/o/(.+))?/?$", path)):
            return MISSING
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}
        name = unquote(match[2]) if match[2] else query.get("name")
        generation = str(bucket.generations[name] if name in bucket.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition failed"}}
        if path.startswith("/upload"):
            return self.upload(name, query, body)
        if not name:
            return bucket.listing(**query)
        if name not in bucket.objects:
            return MISSING
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if match[3]:
            data = bucket.objects.pop(name) if "/moveTo/" in path else bucket.objects[name]
            _, facts = bucket.store(unquote(match[3]), data)
            return 200, facts if "/moveTo/" in path else {"done": True, "resource": facts}
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b""
        return self.download(name) if query.get("alt") == "media" else (200, bucket.facts(name))

    def upload(self, name, query, body):
        if query.get("uploadType") == "multipart":
            _, facts, content = body.rpartition(b"\n--")[0].split(b"\n\n", 2)
            return self.server.store(json.loads(facts.splitlines()[0])["name"], content)
        if query.get("uploadType") == "resumable":
            self.extra["Location"] = f"http://{self.server.address}/upload/b/bucket/o?upload_id=1&name={quote(name)}"
            return 200, {}
        return self.server.store(name, body)

    def download(self, name):
        data = self.server.objects[name]
        self.extra["x-goog-generation"] = self.server.generations[name]
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        self.extra["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return 206, data[first : last + 1]

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gs(monkeypatch):
    """The bucket gs://bucket, for this process."""
    with Bucket() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        store, registry = pytest.importorskip("gcsfs.core").GCSFileSystem, importlib.import_module("fsspec.registry")
        monkeypatch.setitem(registry._registry, "gs", store)  # whatever the environment was when gcsfs was imported
        monkeypatch.setitem(importlib.import_module("fsspec.config").conf, "gs", {"token": "anon"})
        store.clear_instance_cache()
        yield server
        server.shutdown()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The bucket s3://bucket, behind a relay that can make requests fail."""
    from benchmarks.store import s3_store

    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server, minio")
    s3fs = pytest.importorskip("s3fs")
    with s3_store(tmp_path / "store") as relay:
        for name, value in relay.environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield relay
    s3fs.S3FileSystem.clear_instance_cache()
