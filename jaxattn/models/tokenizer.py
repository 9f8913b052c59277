"""A checkpoint's tokenizer, as transformers builds it."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxattn.models.files import TEMPLATES, Checkpoint, CheckpointError, blaming, require

# What walking parsed JSON raises when its structure is not the expected one.
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
# The fields of config.json by which transformers chooses and adjusts a tokenizer.
_HINTS = ("model_type", "tokenizer_class", "transformers_version")


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Any:
    """The checkpoint's `tokenizers.Tokenizer`, for `encode(text).ids` and `decode(ids)`. It never truncates or pads.

    It gives the same ids as transformers, which adjusts tokenizer.json by the settings in tokenizer_config.json.
    """
    return read_tokenizer(Checkpoint(name_or_folder)).backend_tokenizer


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """transformers' tokenizer, with the chat template. No code of the checkpoint's is run."""
    files = _tokenizer_files(checkpoint)
    hints = {name: value for name, value in checkpoint.optional_json("config.json").items() if name in _HINTS}
    files["config.json"] = json.dumps(hints)  # Without the file, transformers ignores `fix_mistral_regex`.
    with _without_warnings():
        transformers = require("transformers")
        config = transformers.PreTrainedConfig(name_or_path=checkpoint.name, **hints)
        # transformers reads only plain UTF-8, and only from a folder, so it gets a folder of clean copies.
        with tempfile.TemporaryDirectory() as folder:
            for file, text in files.items():
                (path := Path(folder, file)).parent.mkdir(exist_ok=True)
                path.write_text(text, encoding="utf-8")
            # The tokenizers library raises nothing narrower than Exception.
            with blaming(f"{checkpoint.folder / 'tokenizer.json'} or its tokenizer_config.json", Exception):
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
                # Limits that were saved along with a tokenizer would cut a long prompt without a word.
                tokenizer.backend_tokenizer.no_truncation()
                tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def read_end_token(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The id of the `eos_token` in tokenizer_config.json, if there is one. Loading a model needs no tokenizer."""
    settings = checkpoint.optional_json("tokenizer_config.json")
    token = settings.get("eos_token")
    if not isinstance(token := token.get("content") if isinstance(token, dict) else token, str):
        return ()
    with blaming(checkpoint.folder / "tokenizer_config.json", *_MALFORMED):
        added = {entry["content"]: int(index) for index, entry in settings.get("added_tokens_decoder", {}).items()}
    if token in added:
        return (added[token],)
    saved = checkpoint.optional_json("tokenizer.json")
    with blaming(checkpoint.folder / "tokenizer.json", *_MALFORMED):
        added = {entry["content"]: int(entry["id"]) for entry in saved.get("added_tokens", [])}
    return (added[token],) if token in added else ()


def _tokenizer_files(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of each file that defines the tokenizer, in the form that transformers insists on."""
    tokenizer: dict[str, Any] = {"added_tokens": []} | checkpoint.json("tokenizer.json")
    if tokenizer.get("version") == "2.0":
        raise CheckpointError(
            f"{checkpoint.folder / 'tokenizer.json'} is in the format of tokenizers 1, which transformers cannot read; "
            "use the file that the model was published with"
        )
    settings = {
        name: {"__type": "AddedToken"} | value if name.endswith("_token") and isinstance(value, dict) else value
        for name, value in checkpoint.optional_json("tokenizer_config.json").items()
        if name != "auto_map"  # It points to the checkpoint's own code.
    }
    parsed = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    if "added_tokens_decoder" not in settings:  # It replaced these two files.
        parsed |= {file: checkpoint.optional_json(file) for file in ("special_tokens_map.json", "added_tokens.json")}
    files = {file: json.dumps(content) for file, content in parsed.items()}
    for pattern in TEMPLATES:
        for path in checkpoint.folder.glob(pattern):
            with blaming(path, OSError, UnicodeDecodeError):
                files[str(path.relative_to(checkpoint.folder))] = path.read_text(encoding="utf-8-sig")
    return files


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """transformers warns that PyTorch is missing while it is imported, before its verbosity can be set."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
