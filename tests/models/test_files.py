"""Checkpoints on the hub. No test here opens a connection."""

import hashlib
import shutil
from unittest import mock

import huggingface_hub.constants
import pytest
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory

from jaxattn import models
from tests.models.chain import llama2_tokenizer
from tests.models.checkpoints import LLAMA, random_tensors, write_checkpoint

NAME, COMMIT = "someone/tiny", "c" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where an offline client looks for the model `NAME`. The folder does not exist yet."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


class Hub:
    """Answers the real client from a folder, in this process. `faults` gives some files another status."""

    def __init__(self, folder):
        self.folder, self.faults, self.asked, self.is_down = folder, {}, [], False

    def __call__(self, request):
        path = request.url.path
        name = path.rpartition("/")[2]
        if "/resolve/" in path:
            self.asked.append(name)
        if self.is_down:
            raise httpx.ConnectError("no network")
        files = {file.name: file.read_bytes() for file in self.folder.iterdir()}
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            return httpx.Response(200, json=listing)
        if "/resolve/" not in path:
            return httpx.Response(200, json={"id": NAME, "sha": COMMIT})
        if name in self.faults or name not in files:
            status, code = self.faults.get(name, (404, "EntryNotFound"))
            return httpx.Response(status, headers={"X-Error-Code": code})
        return httpx.Response(200, content=files[name], headers={"X-Repo-Commit": COMMIT, "ETag": ids[name]})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has a model and a tokenizer, and the client's cache is empty."""
    hub = Hub(write_checkpoint(tmp_path / "remote", LLAMA, random_tensors(LLAMA)))
    llama2_tokenizer().save(str(hub.folder / "tokenizer.json"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def test_files_that_the_hub_lacks_are_not_waited_for_when_the_network_is_down(hub):
    models.load_tokenizer(NAME)
    hub.is_down, hub.asked = True, []
    assert models.load_tokenizer(NAME).token_to_id("<|end|>") == 3
    assert hub.asked == []  # The client would try each for 23 seconds.


def test_a_file_that_the_hub_fails_to_serve_is_not_taken_for_absent(hub):
    (hub.folder / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    hub.faults["special_tokens_map.json"] = 403, ""
    with pytest.raises(models.CheckpointError, match=r"did not serve someone/tiny: .*403"):
        models.load_tokenizer(NAME)


def test_a_single_file_on_the_hub_wins_over_a_stale_index(hub):
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-0.safetensors"}}')
    assert models.load(NAME).vocab_size == 50


def test_a_gated_model_says_how_to_get_access(hub):
    hub.faults["config.json"] = 401, "GatedRepo"  # Anyone may list its files.
    with pytest.raises(models.CheckpointError, match="someone/tiny is gated: ask for access"):
        models.load(NAME)


def test_a_model_on_the_hub_with_weights_in_another_format_says_so(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(models.CheckpointError, match="weights in other formats are not read"):
        models.load(NAME)


def test_a_cached_model_loads_quietly_with_no_network(snapshot, capfd):
    write_checkpoint(snapshot, LLAMA, random_tensors(LLAMA), shards=2)
    assert models.load(NAME).vocab_size == 50
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_half_cached", [False, True])
def test_no_network_is_reported_in_one_line(snapshot, is_half_cached):
    if is_half_cached:
        (write_checkpoint(snapshot, LLAMA, random_tensors(LLAMA)) / "model.safetensors").unlink()
    with pytest.raises(models.CheckpointError, match=r"^someone/tiny .* check the network .* or give a folder$"):
        models.load(NAME)


def test_only_the_listed_shards_are_downloaded_and_from_the_same_commit(snapshot, tmp_path, monkeypatch):
    remote = write_checkpoint(tmp_path / "remote", LLAMA, random_tensors(LLAMA), shards=2)
    shutil.copytree(remote, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    downloads = []

    def download(name, file, revision):
        downloads.append((name, file, revision))
        shutil.copy(remote / file, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    models.load(NAME)
    assert downloads == [(NAME, "model-0.safetensors", COMMIT), (NAME, "model-1.safetensors", COMMIT)]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(snapshot):
    (write_checkpoint(snapshot, LLAMA | {"model_type": "gpt2"}, {}) / "model.safetensors").unlink()
    with pytest.raises(models.CheckpointError, match="model_type='gpt2' is not supported"):
        models.load(NAME)


def test_a_failed_download_is_reported_in_one_line(snapshot, monkeypatch):
    def download(*args, **kwargs):
        raise OSError("No space left\non device")

    (write_checkpoint(snapshot, LLAMA, {}) / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(
        models.CheckpointError, match="downloading someone/tiny failed: OSError: No space left on device"
    ):
        models.load(NAME)


@pytest.mark.parametrize("status", [403, 503])
def test_a_refusal_is_reported_with_the_hubs_reason(snapshot, monkeypatch, status):
    def refuse(*args, **kwargs):
        response = mock.Mock(status_code=status, headers={})
        raise huggingface_hub.errors.HfHubHTTPError(f"\n\n{status}: not in\nyour region", response=response)

    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", refuse)
    with pytest.raises(models.CheckpointError, match=f"did not serve someone/tiny: {status}: not in your region$"):
        models.load(NAME)


def test_files_that_a_model_can_do_without_need_not_be_cached(snapshot):
    write_checkpoint(snapshot, LLAMA, random_tensors(LLAMA))
    (snapshot / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    assert models.load(NAME).end_tokens == (2,)
    llama2_tokenizer().save(str(snapshot / "tokenizer.json"))
    assert models.load_tokenizer(NAME).token_to_id("<|end|>") == 3
