"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from trainer.config.compose import compose
from trainer.config.schema import ModelConfig
from trainer.data.tokenizer_files import chat_templates, find_files
from trainer.errors import InputError
from trainer.hub.adapter import adapter_keys
from trainer.hub.files import GENERATION, WEIGHTS, fetch_weights, optional_file, pinned

NAME, COMMIT = "harbour/pilot", "c" * 40
NAMED = "additional_chat_templates"
TEMPLATES = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
FILES = {
    "config.json": "{}",
    GENERATION: '{"eos_token_id": 3}',
    WEIGHTS: "weights",
    "tokenizer.json": '{"model": 1}',
    "tokenizer_config.json": '{"eos_token": "."}',
    "special_tokens_map.json": '{"bos_token": "^"}',
    "tokenizer.model": "pieces",
    "chat_template.jinja": TEMPLATES["default"],
    f"{NAMED}/tool_use.jinja": TEMPLATES["tool_use"],
    f"{NAMED}/rag.jinja": TEMPLATES["rag"],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        _, is_listing, rest = self.path.partition("?")[0].partition("/tree/")
        name = (rest or self.path.partition("/resolve/")[2]).partition("/")[2]
        text = hub.files.get(name)
        if is_listing and (inside := [path for path in hub.files if path.startswith(f"{name}/")]):
            text = json.dumps([{"type": "file", "path": p, "size": 1, "oid": "0"} for p in inside])
        status = hub.failures.get(name, 404 if text is None else 200)
        if status == "hang up":
            return
        body = b"" if status != 200 else text if isinstance(text, bytes) else text.encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if status == 404 and name not in hub.failures:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.failures, server.requests = dict(FILES), {}, []
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    api = huggingface_hub.HfApi(address)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", api.list_repo_tree)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def fetch_everything():
    model = pinned(ModelConfig("hf", pretrained=NAME))
    fetch_weights(model)
    return model, find_files("model.pretrained", NAME, model.revision, everything=True)


def test_all_files_are_fetched_once_and_then_found_without_the_hub(hub):
    model, files = fetch_everything()
    assert chat_templates(None, files) == TEMPLATES
    assert files["tokenizer.model"].read_text() == "pieces"
    hub.requests.clear()
    fetch_weights(model)
    assert find_files("model.pretrained", NAME, COMMIT) == find_files("data.tokenizer", NAME, None)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        *((name, 503) for name in (*FILES, NAMED)),
        *(("chat_template.jinja", failure) for failure in (403, 429, 500, "hang up")),
    ],
)
def test_a_failure_is_never_taken_for_an_absent_file(hub, name, failure):
    hub.failures[name] = failure
    with pytest.raises(InputError, match=rf"{name}/? could not be fetched.*HF_HUB_OFFLINE=1"):
        fetch_everything()
    hub.failures.clear()
    model, files = fetch_everything()
    assert chat_templates(None, files) == TEMPLATES and optional_file(model, GENERATION)


@pytest.mark.parametrize("as_a_mirror_does", [False, True])
def test_a_404_means_absent(hub, as_a_mirror_does):
    hub.files = {name: FILES[name] for name in ("config.json", WEIGHTS, "tokenizer.json")}
    if as_a_mirror_does:  # with none of the hub's own headers
        hub.failures = dict.fromkeys({*FILES, NAMED} - set(hub.files), 404)
    model, files = fetch_everything()
    assert set(files) == {"config.json", "tokenizer.json"}
    assert optional_file(model, GENERATION) is None
    hub.requests.clear()
    fetch_weights(model)
    assert find_files("data.tokenizer", NAME, None, everything=True) == files
    assert not hub.requests


@pytest.mark.parametrize("with_its_base", [True, False])
def test_an_adapter_on_the_hub_is_pinned_and_names_its_base(hub, with_its_base):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    settings |= {"base_model_name_or_path": "harbour/base", "revision": "v1"}
    hub.files["adapter_config.json"] = json.dumps(settings)
    hub.files["adapter_model.safetensors"] = save({"q_proj.lora_A.weight": np.ones((2, 4))})
    if not with_its_base:
        del hub.files["config.json"]
    config = compose([f"model.pretrained={NAME}"], adapter_keys=adapter_keys)
    assert (config.model.pretrained, config.model.revision) == ("harbour/base", "v1")
    assert config.model.adapter == f"{NAME}@{COMMIT}"
    assert config.lora.targets == ["q_proj"]
    assert not any(f"/{WEIGHTS}" in path for path in hub.requests)


def test_offline_on_purpose_uses_the_cache_and_remembers_nothing(hub, monkeypatch):
    for name in ("tokenizer.json", f"{NAMED}/tool_use.jinja"):
        huggingface_hub.hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert list(chat_templates(None, find_files("data.tokenizer", NAME, None))) == ["tool_use"]
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        find_files("data.tokenizer", "harbour/other", None)
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert chat_templates(None, find_files("data.tokenizer", NAME, None)) == TEMPLATES
