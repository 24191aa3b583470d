"""An HTTP server and a stand-in for S3, both on loopback. Benchmarks use them too."""

import base64
import contextlib
import email.utils
import gzip
import os
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    time: float
    target: str  # as it came


class HttpServer(ThreadingHTTPServer):
    """Serves a folder, for the length of a `with` block. Its attributes may change meanwhile.

    Args:
        ranges: Whether it heeds a `Range` header.
        versions: Whether it sends `ETag` and `Last-Modified`.
        delay: Seconds before each answer.
        compresses: Whether it sends gzip to a client that accepts it, as a CDN does.
        headers, login, query: What a request must have: a dict, "user:password", "token=abc".

    `fault` takes each `Request`, and returns None, a status, a status with headers, "drop" (no
    answer), "cut" (half of the body) or "page" (a short text with status 200). `requests` lists all
    that have come. It answers for any host, as a proxy does.
    """

    request_queue_size = 256
    longest_range = 1 << 60

    def __init__(
        self,
        folder,
        *,
        ranges=True,
        versions=True,
        delay=0.0,
        compresses=False,
        headers=None,
        login=None,
        query=None,
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges, self.versions = Path(folder), ranges, versions
        self.delay, self.compresses, self.query = delay, compresses, query
        self.headers = dict(headers or {})
        if login:
            self.headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.connections = [], set()
        self.fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def server_bind(self):
        """Without the look-up of the host's name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def stop(self):
        """Connections that are kept alive end too."""
        self.shutdown()
        self.server_close()
        for connection in [*self.connections]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def fail(self, *faults, when=lambda request: True):
        """The next requests for which `when` holds get these, one each."""
        rest = iter(faults)
        self.fault = lambda request: next(rest, None) if when(request) else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):  # a client may stop reading
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, (path, _, query) = (
            self.server,
            re.sub("^http://[^/]*", "", self.path).partition("?"),
        )
        span, now = self.headers["Range"], time.monotonic()
        request = Request(self.command, unquote(path), span, now, self.path)
        server.requests.append(request)
        time.sleep(server.delay)
        fault = server.fault(request)
        self.close_connection |= fault in ("drop", "cut")
        if fault == "drop":
            return
        is_known = all(self.headers[name] == value for name, value in server.headers.items())
        if not is_known or (server.query and unquote(server.query) != unquote(query)):
            fault = 403
        fault = (fault, {}) if type(fault) is int else fault
        status, headers, body = (*fault, b"") if type(fault) is tuple else self._answer(request)
        if fault == "page":
            status, headers, body = 200, {}, b"busy"
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        size = len(body) // 2 if fault == "cut" else len(body)
        if isinstance(body, range):
            with open(server.folder / request.path.lstrip("/"), "rb") as file:
                if self.command == "GET" and size:  # as real servers do, at little cost
                    self.connection.sendfile(file, body.start, size)
        elif self.command == "GET":
            self.wfile.write(body[:size])

    do_HEAD = do_GET

    def _answer(self, request):
        server, path = self.server, self.server.folder / request.path.lstrip("/")
        if ".." in path.parts or not path.exists():
            return 404, {}, b""
        if path.is_dir():
            names = [quote(one.name) + "/" * one.is_dir() for one in path.iterdir()]
            links = "".join(f'<a href="{name}">{name}</a>\n' for name in ["../", "?C=N", *names])
            return 200, {"Content-Type": "text/html"}, links.encode()
        info, headers = path.stat(), {"Content-Type": "application/octet-stream"}
        if server.versions:
            headers["ETag"] = f'"{info.st_mtime_ns:x}-{info.st_size:x}"'
            headers["Last-Modified"] = email.utils.formatdate(info.st_mtime, usegmt=True)
        if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            return 200, {**headers, "Content-Encoding": "gzip"}, gzip.compress(path.read_bytes())
        status, start, end = 200, 0, info.st_size
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.range or "")):
            status, start, end = 206, int(asked[1]), min(end, int(asked[2] or end) + 1)
            end = min(end, start + server.longest_range)
            if start >= end:
                return 416, {}, b""
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{info.st_size}"
        return status, headers, range(start, end)


@contextlib.contextmanager
def s3_server():
    """Gives the `storage_options` for it. No setting or key of this machine's is used."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    own = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    keys = {"key": "madeup-key", "secret": "madeup-secret", "token": "madeup-token"}
    before = {name: os.environ.pop(name) for name in [*os.environ] if name.startswith("AWS_")}
    os.environ.update(own)
    try:
        yield {"endpoint_url": endpoint, **keys}
    finally:
        server.stop()
        for name in own:
            del os.environ[name]
        os.environ.update(before)
