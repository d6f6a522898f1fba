"""A loopback server with the hub's layout, for the real client to talk to.

with Hub() as hub:
    hub.add("owner/name", {"data/train-00000-of-00001.parquet": parquet(text=["a", "b"])})
    hub.use(monkeypatch, cache)  # this process; a child takes env={**os.environ, **hub.environment(cache)}
"""

import hashlib
import io
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 1000  # files in one answer


def parquet(**columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repo, commit or branch) -> (commit, files, the card's configs)
        self.plain = {}  # path -> bytes, for a server that is not the hub
        self.requests = []
        self.cuts = 0  # so many downloads break off halfway
        self.altered = False  # downloads arrive with their last byte changed
        self.silent = False  # requests get no answer
        self.busy_once = None  # the status with which each path is answered the first time
        self.failing = {}  # a file's name -> the status and headers of each answer, or "stall" for none
        self.delay = 0  # seconds before each answer
        self.closing = threading.Event()

    def add(self, repo, files, *, configs=None, commit=None):
        """Make a commit the head of main."""
        commit = commit or sha256(repr((files, configs)).encode())[:40]
        self.revisions[repo, commit] = self.revisions[repo, "main"] = (commit, files, configs)
        return commit

    def environment(self, cache):
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}

    def use(self, monkeypatch, cache):
        """The client read its variables when it was imported, so its constants are set too."""
        from huggingface_hub import constants, file_download, hf_api

        for name, value in self.environment(cache).items():
            monkeypatch.setenv(name, value)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for module in (constants, hf_api, file_download):  # older versions copy the constants into their modules
            for name in values.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, values[name])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # Both libraries keep a client that remembers the endpoint it was made with.
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        if "transformers" in sys.modules:
            monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
            monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(cache), raising=False)

    def downloads(self):
        """The names of the files fetched so far."""
        return [path.rpartition("/")[2] for method, path in self.requests if method == "GET" and "/resolve/" in path]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/api/agent-harnesses":  # the client's own look-up for its User-Agent, once a process
            return self.send(404, b"", {})
        hub.requests.append((self.command, path))
        status, headers = hub.failing.get(path.rpartition("/")[2], (None, None))
        if hub.silent or status == "stall":
            return hub.closing.wait()
        if status:
            return self.send(status, b"", headers)
        if hub.busy_once and hub.requests.count((self.command, path)) == 1:
            return self.send(hub.busy_once, b"", {"Retry-After": 0})
        hub.closing.wait(hub.delay)
        if path in hub.plain:
            return self.send_file(hub.plain[path], {})
        listing = re.fullmatch("/api/datasets/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        listing = listing or re.fullmatch("/api/models/([^/]+/[^/]+)/revision/(.+)", path)
        asked = listing or re.fullmatch("(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        tree = re.fullmatch("/api/(?:models|datasets)/([^/]+/[^/]+)/tree/([^/]+)/?", path)
        if tree and tree.groups() in hub.revisions:
            entries = [_tree_entry(*file) for file in hub.revisions[tree.groups()][1].items()]
            start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
            more = {"Link": f'<{hub.url}{path}?cursor={start + PAGE}>; rel="next"'} if entries[start + PAGE :] else {}
            return self.send(200, json.dumps(entries[start : start + PAGE]).encode(), more)
        if path.startswith("/api/models/") and not listing:  # transformers looks for a folder of chat templates
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if not asked or (asked[1], "main") not in hub.revisions:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if (asked[1], asked[2] or "main") not in hub.revisions:
            return self.send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files, configs = hub.revisions[asked[1], asked[2] or "main"]
        if listing:
            info = {"id": asked[1], "sha": commit, "siblings": [_sibling(*file) for file in files.items()][:PAGE]}
            info |= {"private": False, "downloads": 0, "likes": 0, "tags": []}
            return self.send(
                200, json.dumps(info | ({"cardData": {"configs": configs}} if configs else {})).encode(), {}
            )
        if asked[3] not in files:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(files[asked[3]], {"X-Repo-Commit": commit, "ETag": f'"{sha256(files[asked[3]])}"'})

    do_HEAD = do_GET

    def send_file(self, data, headers):
        hub = self.server
        cut = self.command == "GET" and hub.cuts > 0
        hub.cuts -= cut
        self.send(200, data[:-1] + b"?" if hub.altered else data, headers, cut)

    def send(self, status, body, headers, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


def _tree_entry(name, data):
    sibling = _sibling(name, data)
    lfs = {"lfs": sibling["lfs"] | {"oid": sibling["lfs"]["sha256"]}} if "lfs" in sibling else {}
    return {"type": "file", "path": name, "size": len(data), "oid": sibling["blobId"]} | lfs


def _sibling(name, data):
    """As on the hub, only files in large-file storage have a SHA-256."""
    entry = {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    if name.endswith((".parquet", ".gz")):
        entry["lfs"] = {"size": len(data), "sha256": sha256(data), "pointerSize": 130}
    return entry
