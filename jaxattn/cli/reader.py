"""Reading a file of prompts."""

import contextlib
import itertools
import re
import sys
from collections.abc import Collection
from pathlib import Path

from jaxattn.cli.prompts import Prompt, parse_json_line
from jaxattn.engine.requests import MAX_COMPLETIONS

MAX_BYTES = 2**30
_ADVICE = "must have one prompt on each line: use JSON lines (.jsonl) or plain text (.txt)"
_SPLIT = "split it, and run the command on each part"
_NEWLINE, _LINE = re.compile(r"\r\n?|\n"), re.compile(r"\S[^\r\n]*")
_JSON_RECORD = re.compile(r'\{.*"(prompt|messages)"\s*:')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_START = re.compile(r'[\[{]\s*(["{]|$)')
_TABLE_HEADER = re.compile(r'(^|[,;\t])"?prompts?"?([,;\t]|$)', re.IGNORECASE)


def read_prompts(path: Path) -> list[Prompt]:
    """The prompts of a UTF-8 file, or of standard input for "-": one on each line that is not blank."""
    name, suffix = "standard input" if str(path) == "-" else str(path), path.suffix.lower()
    if suffix in (".json", ".csv", ".tsv", ".xlsx", ".parquet"):
        raise ValueError(f"{name} {_ADVICE}")
    lines = _lines(_content(path, name), name)
    if _is_json_lines(suffix, lines.values()):
        return [parse_json_line(line, f"{name}, line {number}") for number, line in lines.items()]
    if len(lines) > 1 and _TABLE_HEADER.search(header := lines[min(lines)]):
        raise ValueError(f"{name} starts with a table's header, {header!r:.60}, but {_ADVICE}")
    return [Prompt(line, f"{name}, line {number}") for number, line in lines.items()]


def _content(path: Path, name: str) -> bytearray:
    content, size = bytearray(), 0 if str(path) == "-" else path.stat().st_size  # A pipe's is 0.
    with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
        # One read up to the limit would reserve that much memory.
        while size <= MAX_BYTES and (piece := file.readline(2**20)):
            content += piece
            size = max(size, len(content))
    if size > MAX_BYTES:
        raise ValueError(f"{name} has more than {MAX_BYTES} bytes; {_SPLIT}")
    return content


def _lines(content: bytearray, name: str) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        number = 1 + sum(1 for _ in _NEWLINE.finditer(content[: error.start].decode()))
        raise ValueError(f"{name} is not UTF-8 text (in line {number}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} has NUL characters, as UTF-16 and binary files do; save it as UTF-8")
    if any(itertools.islice(_LINE.finditer(text), MAX_COMPLETIONS, None)):
        raise ValueError(f"{name} has more than {MAX_COMPLETIONS} prompts; {_SPLIT}")
    # Not `splitlines`, which also splits at characters that a JSON string may hold. Files that were joined may each
    # have had a byte order mark.
    stripped = (line.removeprefix("\ufeff").strip() for line in _NEWLINE.split(text))
    lines = {number: line for number, line in enumerate(stripped, 1) if line}
    if not lines:
        raise ValueError(f"{name} has no prompts; put one on each line")
    return lines


def _is_json_lines(suffix: str, lines: Collection[str]) -> bool:
    """A pipe has no suffix to go by. A .txt file is text, unless it has a line that can only be meant as ours."""
    if suffix in (".jsonl", ".ndjson") or any(map(_JSON_RECORD.match, lines)):
        return True
    return suffix != ".txt" and (any(map(_JSON_START.match, lines)) or all(map(_JSON_STRING.fullmatch, lines)))
