"""A stand-in for Hugging Face and ModelScope on loopback, for their real clients."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40
GATED = b"gated"  # a file that is listed, and refused


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, repositories = urlsplit(self.path), self.server.repositories
        asked = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = None
        if found := re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/\w+/(.+)", url.path):
            body = repositories.get(found[1], {}).get(unquote(found[2]))
        elif (found := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)/tree/main", url.path)) and found[1] in repositories:
            files = repositories[found[1]].items()
            body = json.dumps([{"type": "file", "path": n, "size": len(d), "oid": COMMIT} for n, d in files]).encode()
        elif (found := re.fullmatch(r"/api/v1/\w+/([^/]+/[^/]+)(.*)", url.path)) and found[1] in repositories:
            files = repositories[found[1]]
            listed = [
                {
                    "Path": name,
                    "Name": name,
                    "Type": "blob",
                    "Size": len(data),
                    "Sha256": hashlib.sha256(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            about = {"Files": listed, "RevisionMap": {"Branches": [{"Revision": "master"}], "Tags": []}}
            body = (
                files.get(asked.get("FilePath")) or json.dumps({"Code": 200, "Success": True, "Data": about}).encode()
            )
        if body is GATED:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
        else:
            self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(repositories, monkeypatch, cache):
    """`repositories` maps names to their files. This process, and those started meanwhile, use it as both hubs."""
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        # Hugging Face's client has read those variables as it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr("modelscope_hub.config._default_config", None)  # and ModelScope's, on first use
        try:
            yield
        finally:
            server.shutdown()
