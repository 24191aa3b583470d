"""Stand-ins on loopback for the routes of the Hugging Face Hub and of Cloud Storage."""

import collections
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from servers import HttpServer

PAGE = 50  # entries of a listing


class _Routes(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_file(self, data, has_ranges=True):
        self.server.count["downloads"] += 1
        if self.server.refusal:
            error = {"error": {"message": "no access"}}
            return self.reply(error, self.server.refusal)
        asked = [*map(int, re.findall(r"\d+", self.headers.get("Range", "")))] * has_ranges
        part = data[asked[0] : asked[1] + 1] if asked else data
        self.server.count["bytes"] += len(part)
        return self.reply(part, 206 if asked else 200)

    def do_GET(self):
        url = urlsplit(self.path)
        self.get(unquote(url.path), {key: one for key, (one, *_) in parse_qs(url.query).items()})


class Service(HttpServer):
    """It holds `files`, by name. `count` has the API's calls, the downloads and their bytes."""

    def __init__(self, files):
        super().__init__(".")
        self.RequestHandlerClass, self.files = self.Routes, files
        self.count, self.refusal = collections.Counter(), None

    def handle_error(self, *_):
        """A client may close a connection that it has kept alive."""

    def below(self, prefix, is_recursive):
        """The names of the files, and of the folders with a slash at their end."""
        rests = (name[len(prefix) :] for name in self.files if name.startswith(prefix))
        cut = rests if is_recursive else ("".join(rest.partition("/")[:2]) for rest in rests)
        return sorted({prefix + rest for rest in cut})


class Hub(Service):
    """It has the one data set me/set. `commit` gives it other files."""

    def __init__(self, files):
        super().__init__(files)
        self.commits = {}
        self.commit(files)

    def commit(self, files):
        self.sha = f"{len(self.commits):040x}"
        self.files = self.commits[self.sha] = files

    def entry(self, name):
        if name.endswith("/"):
            return {"type": "directory", "oid": "tree", "size": 0, "path": name[:-1]}
        data = self.files[name]
        return {"type": "file", "oid": f"{hash(data):x}", "size": len(data), "path": name}

    class Routes(_Routes):
        def get(self, path, query):
            hub = self.server
            if file := re.fullmatch(r"/datasets/me/set/resolve/(\w+)/(.*)", path):
                return self.send_file(hub.commits.get(file[1], hub.files)[file[2]])
            hub.count["api"] += 1
            if not (tree := re.fullmatch(r"/api/datasets/me/set/tree/\w+/?(.*)", path)):
                return self.reply({"id": "me/set", "sha": hub.sha})
            is_recursive = query.get("recursive", "").lower() == "true"
            names = hub.below(tree[1] and tree[1] + "/", is_recursive)
            if is_recursive:
                folders = {name[: m.end()] for name in names for m in re.finditer("/", name)}
                names = sorted({*names, *(one for one in folders if len(one) > len(tree[1]) + 1)})
            if not names:
                return self.reply({}, 404, **{"X-Error-Code": "EntryNotFound"})
            end = int(query.get("cursor", 0)) + PAGE
            more = f"{hub.url}{path}?recursive={is_recursive}&cursor={end}"
            link = {"Link": f'<{more}>; rel="next"'} if end < len(names) else {}
            return self.reply([*map(hub.entry, names[end - PAGE : end])], **link)

        def do_POST(self):
            self.server.count["api"] += 1
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            known = {*self.server.files, *self.server.below("", False)}
            names = [name for path in asked for name in (path, f"{path}/") if name in known]
            self.reply([*map(self.server.entry, names)])


class CloudStorage(Service):
    """It has the one bucket b. `metadata` is added to that of each object."""

    def __init__(self, files):
        super().__init__(files)
        self.metadata = {"etag": "first"}
        self.options = {"token": "anon", "project": "p", "endpoint_url": self.url}

    def entry(self, name):
        data = self.files[name]
        own = {"bucket": "b", "name": name, "size": len(data), "generation": str(abs(hash(data)))}
        return {"kind": "storage#object", **own, **self.metadata}

    class Routes(_Routes):
        def get(self, path, query):
            bucket, name = self.server, path.partition("/o/")[2]
            if query.get("alt") == "media":
                return self.send_file(bucket.files[name], "contentEncoding" not in bucket.metadata)
            bucket.count["api"] += 1
            if name:
                is_there = name in bucket.files
                return self.reply(bucket.entry(name)) if is_there else self.reply({}, 404)
            names = bucket.below(query.get("prefix", ""), "delimiter" not in query)
            end = int(query.get("pageToken", 0)) + PAGE
            page = names[end - PAGE : end]
            listing = {
                "kind": "storage#objects",
                "items": [bucket.entry(name) for name in page if name in bucket.files],
                "prefixes": [name for name in page if name not in bucket.files],
            }
            return self.reply(listing | ({"nextPageToken": str(end)} if end < len(names) else {}))
