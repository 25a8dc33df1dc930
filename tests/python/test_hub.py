"""Hub models, from a stand-in for the hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

import shardwise
from adapters import configure, train
from publishers import publish, wide_model
from reference import TOLERANCE, assert_matches, error, save_word_tokenizer
from shardwise.errors import CheckpointError, NotFoundError
from test_plan import plan

COMMIT, TOKEN = "c0ffee" + "0" * 34, "hf_letmein"


class Handler(BaseHTTPRequestHandler):
    """Serves each folder under the server's root as the repository "org/FOLDER", to the bearer of the token."""

    def answer(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")
        root = self.server.root / parts[2]
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, b""
        if parts[3:4] == ["resolve"]:
            self.server.downloads.add(name := "/".join(parts[5:]))
            return (403, b"") if name in self.server.withheld else (200, (root / name).read_bytes())
        files = {str(path.relative_to(root)): path.stat().st_size for path in root.rglob("*") if path.is_file()}
        if parts[3:4] == ["tree"]:
            listing = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in files.items()]
            return 200, json.dumps(listing).encode()
        facts = {"id": f"org/{root.name}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return 200, json.dumps(facts).encode()

    def do_GET(self):
        status, body = self.answer()
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.downloads, server.withheld = tmp_path / "hub", set(), set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        for module in (constants, file_download):  # Older clients have a copy of it.
            template = address + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.HfApi().endpoint == address
        assert huggingface_hub.hf_hub_url("org/model", "config.json").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_private_model_in_a_subfolder_downloads_one_format(load, reference, hub, tmp_path):
    folder = shutil.copytree(reference("llama").folder, hub.root / "model" / "step [1]")
    reference("llama").save_pickles(folder, files=2)
    save_word_tokenizer(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tools.jinja").write_text("{{ messages }}")
    with pytest.raises(NotFoundError, match="your access") as raised:
        load("org/model", subfolder="step [1]", token="hf_wrong")
    assert "hf_wrong" not in str(raised.value)
    model = load("org/model", subfolder="step [1]", token=TOKEN)
    assert_matches(model, reference("llama"))
    assert not any(name.endswith(".bin") for name in hub.downloads)
    model.save(tmp_path / "saved")
    assert (tmp_path / "saved" / "additional_chat_templates" / "tools.jinja").exists()


def test_modelopts_own_file_is_fetched_for_a_plan_and_a_load(load, hub, monkeypatch):
    source = publish(wide_model("llama"), "modelopt-nvfp4", hub.root)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert plan("org/quantised", "--memory", "1GB")["quantize"] == "nvfp4"
    assert hub.downloads == {"config.json", "hf_quant_config.json"}
    assert_matches(load("org/quantised"), source)


def test_a_small_file_that_fails_to_download_is_not_taken_to_be_absent(reference, hub):
    shutil.copytree(reference("llama").folder, hub.root / "model")
    hub.withheld.add("generation_config.json")
    with pytest.raises(NotFoundError, match="could not be fetched"):
        shardwise.load("org/model", token=TOKEN, device="cpu")


def test_an_adapter_on_the_hub_fetches_its_base(load, reference, hub):
    shutil.copytree(reference("llama").folder, hub.root / "base")
    theirs = train(reference("llama"), hub.root / "adapter")
    configure(theirs.folder, base_model_name_or_path="org/base")
    assert_matches(load("org/adapter", token=TOKEN), theirs)


def test_a_file_left_from_an_earlier_upload_is_noticed(reference, hub):
    reference("llama").model.save_pretrained(hub.root / "model", max_shard_size="40KB")
    shutil.copy(reference("llama-biased").folder / "model.safetensors", hub.root / "model")
    shutil.copy(reference("llama-biased").folder / "config.json", hub.root / "model")
    with pytest.raises(CheckpointError, match="two sets of weights"):
        shardwise.load("org/model", token=TOKEN, device="cpu")


def test_an_offline_cache_need_hold_only_what_transformers_downloads(load, reference, hub, monkeypatch):
    reference("llama").model.save_pretrained(hub.root / "model", max_shard_size="40KB")
    reference("llama").save_pickles(hub.root / "model", files=2)
    save_word_tokenizer(hub.root / "model")
    huggingface_hub.snapshot_download("org/model", allow_patterns=["config.json", "model*"], token=TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, COMMIT):
        assert error(load("org/model", revision=revision).logits([1, 2]), reference("llama").logits([1, 2])) < TOLERANCE
    next((hub.root.parent / "cache").rglob("model-00002-*")).unlink()
    with pytest.raises(NotFoundError, match="model-00002"):
        load("org/model")
