"""A real S3 server on loopback, MinIO, behind a relay that delays requests and makes some of them fail."""

import itertools
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

KEY = "loopback-only"  # both the user and the password
REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /")
UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay(socketserver.ThreadingTCPServer):
    """Each request waits for `latency` seconds, and every `fault_every`th is refused, dropped or cut off."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.latency, self.fault_every = port, 0.0, 0
        self.requests, self.faults, self.bytes_sent = itertools.count(1), 0, 0

    @property
    def environment(self) -> dict[str, str]:
        """Sends s3fs here, and keeps it from looking for credentials anywhere else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_address[1]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def next_fault(self) -> str | None:
        number = next(self.requests)
        if not self.fault_every or number % self.fault_every:
            return None
        self.faults += 1
        return ("refuse", "drop", "cut")[number // self.fault_every % 3]


class _Connection(socketserver.BaseRequestHandler):
    server: Relay
    fault: str | None = None

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.port)) as store, suppress(OSError):
            for end in (store, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=[store], daemon=True).start()
            while data := self.request.recv(2**16):
                if REQUEST.match(data):
                    time.sleep(self.server.latency)
                    self.fault = self.server.next_fault()
                    if self.fault == "refuse":
                        self.request.sendall(UNAVAILABLE)
                    if self.fault in ("refuse", "drop"):
                        break
                store.sendall(data)
            store.shutdown(socket.SHUT_RDWR)

    def _answer(self, store: socket.socket) -> None:
        with suppress(OSError):
            while data := store.recv(2**20):
                self.server.bytes_sent += len(data)
                self.request.sendall(data[:-1] if self.fault == "cut" else data)
                if self.fault == "cut":
                    break
            self.request.shutdown(socket.SHUT_RDWR)


@contextmanager
def s3_store(folder: Path) -> Iterator[Relay]:
    """With an empty bucket named `bucket`. Needs the program `minio`."""
    (folder / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--certs-dir", f"{folder}-certs", "--address", f"127.0.0.1:{port}"]
    server = subprocess.Popen([*command, folder], env=os.environ | settings, stdout=subprocess.DEVNULL)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
                break
            time.sleep(0.1)
        with Relay(port) as relay:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            yield relay
            relay.shutdown()
    finally:
        server.kill()
        server.wait()
