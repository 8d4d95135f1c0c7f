import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, hf_api

from cm2ray.errors import UserError
from cm2ray.networks import pretrained, pretrained_tensors

COMMIT = "a" * 40
CONTENT = safetensors.torch.save({"weight": torch.arange(100.0)})


class HubHandler(BaseHTTPRequestHandler):
    """Each repository has ``model.safetensors``, at its root and in ``small``."""

    def do_GET(self):
        path = unquote(self.path)
        self.server.paths.append(path)
        headers = {"X-Repo-Commit": self.server.commit, "ETag": '"1"'}
        status, body = 200, CONTENT
        if path.startswith("/api/"):
            body = json.dumps({"id": "owner/name", "sha": self.server.commit}).encode()
        elif not re.search(r"/resolve/\w+/(small/)?model\.safetensors$", path):
            status, body = 404, b""
            headers["X-Error-Code"] = "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and not (body is CONTENT and self.server.drops_downloads):
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commit, server.paths, server.drops_downloads = COMMIT, [], False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "api_path", "repository", "directory"),
    [
        ("hf://owner/name", "models/owner/name", "", ""),
        ("hf://owner/name/", "models/owner/name", "", ""),
        ("hf://models/owner/name@v1/small", "revision/v1", "", "small/"),
        ("hf://owner/name@refs/pr/3/model.safetensors", "revision/refs/pr/3", "", ""),
        ("hf://owner/name@a%2Fb/model.safetensors", "revision/a/b", "", ""),
        ("hf://datasets/owner/name/model.safetensors", "datasets/owner/name", "datasets/", ""),
        ("https://huggingface.co/owner/name/blob/v2/model.safetensors", "revision/v2", "", ""),
    ],
)
def test_hub_name_resolves_to_commit_and_downloads(server, name, api_path, repository, directory):
    uri = pretrained.locate_weights(name)
    assert uri == f"hf://{repository}owner/name@{COMMIT}/{directory}model.safetensors"
    assert any(path.endswith(api_path) for path in server.paths)
    assert pretrained_tensors.read_tensors(uri)["weight"].tolist() == list(range(100))


def test_unpinned_name_follows_branch_and_works_offline_after_download(server, monkeypatch):
    assert COMMIT in pretrained.locate_weights("hf://owner/name")
    server.commit = "b" * 40
    uri = pretrained.locate_weights("hf://owner/name")
    assert server.commit in uri
    pretrained_tensors.read_tensors(uri)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pretrained.locate_weights("hf://owner/name") == uri
    assert pretrained_tensors.read_tensors(uri)


def test_dropped_download_raises_short_error(server):
    server.drops_downloads = True
    with pytest.raises(UserError, match=r"^Could not download hf://owner/name@.{,220}$"):
        pretrained_tensors.read_tensors(pretrained.locate_weights("hf://owner/name"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://name", "namespace/name"),
        ("hf://buckets/owner/name/a.pt", "has no commit"),
        ("hf://owner/name/a.pt", "neither a file of weights"),
    ],
)
def test_invalid_hub_name_raises_error_naming_cause(server, name, message):
    with pytest.raises(UserError, match=message):
        pretrained.locate_weights(name)
