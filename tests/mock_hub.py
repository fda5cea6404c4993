"""A stand-in for the hub on loopback: the two kinds of request that a download makes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest


def commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@contextmanager
def serve(models, cache):
    """Serve {id: {revision: folder}} to the standard client. Yields the list of files downloaded.

    As on the real hub, the files of a gated model (one under "gated/") can be listed but not fetched.
    """
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path := self.path.split("?")[0])
            match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
            if not match or match[1] not in models:
                return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
            revision = next((name for name in models[match[1]] if (match[2] or "main") in (name, commit(name))), None)
            if revision is None:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            folder = models[match[1]][revision]
            if listing:
                files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
                return self.reply(
                    200, json.dumps({"id": match[1], "sha": commit(revision), "siblings": files}).encode()
                )
            if match[1].startswith("gated/"):
                return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            body = (folder / match[3]).read_bytes()
            fetched.extend([match[3]] * (self.command == "GET"))
            self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit(revision)})

        do_HEAD = do_GET

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for name, value in (dict(headers) | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield fetched
        finally:
            server.shutdown()
