"""A stand-in on loopback for the hub's data sets."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "harbour/log"
_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.failure = None  # the status and the code of every answer
        self.failure_of = lambda action, path: None  # the same, for some requests

    def push(self, files):
        """Make `files`, a mapping from paths to bytes, the new head of main."""
        commit = self.refs["main"] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        if not (route := _ROUTE.fullmatch(unquote(url.path))):  # the client's own, once a process
            return self.send_error(404)
        hub.requests.append(url.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        name, action, revision, path = route.groups()
        self.commit = hub.refs.get(revision or "main", revision)
        if failure := hub.failure or hub.failure_of(action, path):
            return self.answer(*failure)
        if name != NAME:
            return self.answer(404, "RepoNotFound")
        if (files := hub.commits.get(self.commit)) is None:
            return self.answer(404, "RevisionNotFound")
        folders = {file[:at] for file in files for at, sign in enumerate(file) if sign == "/"}
        entries = [{"type": "directory", "path": folder, "oid": "0"} for folder in folders]
        entries += [{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files]
        if action == "resolve":
            body = files.get(path)
        elif action == "paths-info":
            body = [entry for entry in entries if entry["path"] in form["paths"]]
        elif action == "tree":
            inside = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            pattern = re.escape(f"{path}/" if path else "") + inside
            body = [entry for entry in entries if re.fullmatch(pattern, entry["path"])] or None
        else:
            body = {"id": name, "sha": self.commit}
        if body is None:
            return self.answer(404, "EntryNotFound")
        return self.answer(200, None, body if action == "resolve" else json.dumps(body).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, error, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", str(self.commit))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(folder, monkeypatch):
    """Point this process, and those that it starts, at a new hub with its cache in `folder`."""
    import datasets
    import huggingface_hub
    from huggingface_hub import constants

    with Hub() as hub:
        template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_HUB_CACHE", str(folder))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        no_waits = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_waits)
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
    huggingface_hub.close_session()
