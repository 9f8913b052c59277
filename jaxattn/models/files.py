"""A checkpoint's files, in a folder or on the Hugging Face hub. Only JSON, templates and safetensors are opened."""

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
TEMPLATES = ["chat_template.jinja", "additional_chat_templates/*.jinja"]
_SETTINGS = ["config.json", "generation_config.json", "tokenizer_config.json", *TEMPLATES, _INDEX]


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or run. The message is one line."""

    def __init__(self, message: str):
        super().__init__(" ".join(filter(None, map(str.strip, message.splitlines()))))


def require(module: str) -> ModuleType:
    """Imports a module of the `models` extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"reading checkpoints needs {error.name}: install jaxattn[models]") from error


@contextlib.contextmanager
def blaming(path: Path | str, *faults: type[Exception]) -> Iterator[None]:
    """Turns `faults` into a `CheckpointError` that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except faults as error:
        raise CheckpointError(f"{path}: {error}") from error


class Checkpoint:
    """The files of one model. From the hub, the small ones come at once and each large one when it is asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str]):
        self.name = os.fspath(name_or_folder)
        self.folder = Path(self.name).expanduser()
        if os.path.isfile(self.folder):
            raise CheckpointError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        self._is_on_hub = not (self.name and os.path.isdir(self.folder))
        if self._is_on_hub and not isinstance(name_or_folder, str):
            raise CheckpointError(f"{self.name} is not a folder")
        self._listed: set[str] | None = None  # The hub's files. Offline, the cache may not have their list.
        if self._is_on_hub:
            silent = functools.partial(require("tqdm").tqdm, disable=True)
            with self._hub() as hub:
                self.folder = Path(hub.snapshot_download(self.name, allow_patterns=_SETTINGS, tqdm_class=silent))
                self._commit = self.folder.name  # All files come from the same one.
                with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
                    self._listed = {file.path for file in hub.get_cached_repo_tree(self.name, revision=self._commit)}

    def has(self, file: str) -> bool:
        """Whether `file` is on this machine, or known to be on the hub."""
        return (self.folder / file).is_file() or file in (self._listed or ())

    def path(self, file: str, advice: str = "") -> Path:
        """Where `file` is on this machine, downloading it first if need be."""
        path = self.folder / file
        if self._is_on_hub and not path.is_file() and (self._listed is None or file in self._listed):
            with self._hub() as hub:
                hub.hf_hub_download(self.name, file, revision=self._commit)
        if not path.is_file():
            raise CheckpointError(f"{self.name} has no {file}{advice}")
        return path

    def optional_json(self, file: str) -> dict[str, Any]:
        """As `json`, but empty if the checkpoint lacks the file."""
        return self.json(file) if self.has(file) else {}

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        with blaming(path, OSError):
            content = path.read_bytes()
        try:
            parsed = json.loads(content)
        except ValueError as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(parsed, dict):
            raise CheckpointError(f"{path} must hold a JSON object, not {type(parsed).__name__}")
        return parsed

    def weight_files(self) -> list[Path]:
        """The safetensors files that hold the model. Like transformers, this prefers a single file to an index."""
        if self.has(_WEIGHTS) or not self.has(_INDEX):
            return [self.path(_WEIGHTS, f" or {_INDEX}; weights in other formats are not read")]
        shards = self.json(_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(_is_file_name(shard) for shard in shards.values()):
            raise CheckpointError(f"{self.folder / _INDEX}: weight_map must map tensors to files in the same folder")
        return [self.path(shard, f", which {_INDEX} lists") for shard in sorted(set(shards.values()))]

    @contextlib.contextmanager
    def _hub(self) -> Iterator[ModuleType]:
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        try:
            yield hub
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: ask for access on the hub, then run `hf auth login`"
            ) from error
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise CheckpointError(
                f"{self.name!r} is neither a folder nor a model on the Hugging Face hub; "
                "check the spelling, or for a private model run `hf auth login`"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            if isinstance(refusal := error.__cause__, errors.HfHubHTTPError):
                raise CheckpointError(f"the Hugging Face hub did not serve {self.name}: {refusal}") from error
            raise CheckpointError(
                f"{self.name} is not a folder or all in the local cache, and the Hugging Face hub did not serve it; "
                "check the network and HF_HUB_OFFLINE, or give a folder"
            ) from error
        except Exception as error:  # A broken transfer or a full disk, in the words of whichever client the hub uses.
            raise CheckpointError(f"downloading {self.name} failed: {type(error).__name__}: {error}") from error


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
