import io
import json
import tracemalloc
from pathlib import Path

import pytest

from jaxattn.cli.reader import read_prompts

JSON_LINES = '"a\\nb"\r\n \r\n{"id": 3, "prompt": "c\u2028d"}'


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(name, content):
        content = content.encode("utf-8-sig") if isinstance(content, str) else content
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        (tmp_path / name).write_bytes(content)
        return read_prompts(Path(name) if name == "-" else tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["p.JSONL", "p.ndjson", "p.txt", "stdin", "-"])
def test_json_lines_are_read_under_any_name(read, name):
    assert [prompt.text for prompt in read(name, JSON_LINES)] == ["a\nb", "c\u2028d"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("-", " a, b\r\r天\n", ["a, b", "天"]),
        ("-", '"a\\nb"\n"c"', ["a\nb", "c"]),
        ("-", '"To be"\n[INST] or {not}', ['"To be"', "[INST] or {not}"]),
        ("p.txt", '"To be"', ['"To be"']),
        ("p.jsonl", '"a"\r\n\ufeff"b"\r\n\ufeff\r\n', ["a", "b"]),
        ("p.txt", '{"name": "Ada", "born":\nWrite a prompt', ['{"name": "Ada", "born":', "Write a prompt"]),
    ],
)
def test_text_stays_text(read, name, content, expected):
    assert [prompt.text for prompt in read(name, content)] == expected


def test_a_line_is_split_into_options_and_other_fields(read):
    others = {"id": 7, "prompt_id": "x", "topic": "y", "step": 1, "max_tokens": None}
    [prompt] = read("p.jsonl", json.dumps({"prompt": "a", "seed": 3.0, "top_p": None, "stop": ";"} | others))
    assert (repr(prompt.options), prompt.other_fields) == ("{'stop': ';', 'seed': 3}", others)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "a\r\n\r\ndía".encode("cp1252"), r"is not UTF-8 text \(in line 3\)"),
        ("p.txt", "day".encode("utf-16"), "is not UTF-8"),
        ("p.txt", "day".encode("utf-16-le"), "UTF-16"),
        ("-", "\n \n", "standard input has no prompts"),
        ("p.json", '["a"]', "one prompt on each line"),
        ("p.csv", "question\nWhy?", "one prompt on each line"),
        ("-", "id,prompt\n1,Why?", "starts with a table's header, 'id,prompt'"),
        ("-", '[\n"a",\n"b"\n]', "line 1 is not valid JSON"),
        ("-", '{"text": "a"}', "line 1 has no prompt"),
        ("p.jsonl", '"a"\n\nb', "line 3 is not valid JSON"),
        pytest.param("p.jsonl", "[" * 100_000, "line 1 cannot be read", id="deep"),
        pytest.param("p.jsonl", "1" * 5000, "line 1 cannot be read", id="digits"),
        ("p.jsonl", '"\\udcff"', "line 1: the text is not valid Unicode"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 5}, '"max_tokens" is not an option; write "max_new_tokens"'),
        ({"Temprature": 1}, 'write "temperature"'),
        ({"topP": 1}, 'write "top_p"'),
        ({"system_prompt": "a"}, 'write "system"'),
        ({"n": 2}, 'a line cannot set "n"'),
        ({"system": 2}, "system=2 must be a string"),
        ({"messages": [{"role": "user", "content": "a"}]}, "are both given"),
        ({"prompt": None, "messages": []}, "must be a list of one or more"),
        ({"prompt": None, "messages": [{"role": "user", "content": ["a"]}]}, r"messages\[0\]=.* must have a string"),
        ({"prompt": None, "messages": [{"role": "human", "content": "a"}]}, "has the role 'human'"),
    ],
)
def test_a_field_that_would_be_misread_is_refused_by_name(read, fields, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read("p.jsonl", json.dumps({"prompt": "a"} | fields))


def test_a_short_file_takes_little_memory(read):
    tracemalloc.start()
    try:
        read("p.txt", "a")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_file_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr("jaxattn.cli.reader.MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="/dev/zero has more than 1000 bytes; split it"):
        read_prompts(Path("/dev/zero"))


def test_a_large_file_is_refused_unread(tmp_path):
    with open(path := tmp_path / "p.txt", "wb") as file:
        file.truncate(2**30 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="has more than 1073741824 bytes"):
            read_prompts(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_too_many_prompts_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr("jaxattn.cli.reader.MAX_COMPLETIONS", 2)
    assert len(read("p.txt", "a\n \n\nb c\r\n")) == 2
    with pytest.raises(ValueError, match="has more than 2 prompts; split it"):
        read("p.jsonl", "a\nb\rc")
