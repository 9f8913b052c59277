"""Tokenizers, end tokens and chat templates. transformers defines what is right."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from jaxattn import models
from jaxattn.models.chat import Chat
from tests.models.chain import IDS, byte_level_tokenizer, llama2_tokenizer

USER = [{"role": "user", "content": "ok é"}]


def write_tokenizer(folder, tokenizer=None, **settings):
    (tokenizer or llama2_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_the_tokenizer_reads_a_windows_file_and_never_truncates(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "день": 1, "天": 2}, "unk_token": "?"}
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    settings = {
        "version": "1.0",
        "model": model,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "truncation": truncation,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8-sig")
    assert list(models.load_tokenizer(tmp_path).encode("天 день 天 day").ids) == [2, 1, 2, 0]


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(models.CheckpointError, match=r"has no tokenizer\.json"):
        models.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(models.CheckpointError, match=r"tokenizer\.json or its tokenizer_config\.json: "):
        models.load_tokenizer(tmp_path)


def test_a_format_that_transformers_cannot_read_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"version": "2.0"}')
    with pytest.raises(models.CheckpointError, match="in the format of tokenizers 1"):
        models.load_tokenizer(tmp_path)


def test_a_llama_tokenizer_that_is_not_legacy_puts_no_space_after_special_tokens(tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer", legacy=False)
    ids = models.load_tokenizer(tmp_path).encode("ok</s>ok").ids
    assert ids == [IDS[piece] for piece in ("<s>", "▁ok", "</s>", "ok")]
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("ok</s>ok")


def test_a_byte_level_tokenizer_survives_being_called_a_llama_tokenizer(tmp_path):
    tokenizer = models.load_tokenizer(
        write_tokenizer(tmp_path, byte_level_tokenizer(), tokenizer_class="LlamaTokenizer")
    )
    assert tokenizer.encode("a b").ids == byte_level_tokenizer().encode("a b").ids


@pytest.mark.parametrize(("version", "expected"), [("4.57.3", [1, 2]), ("5.0.0", [3])])
def test_mistrals_regex_is_mended_where_transformers_mends_it(tmp_path, version, expected):
    words = ["?", "ok", "Ok", "okOk", *map(str, range(100_000))]  # transformers leaves smaller vocabularies alone
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write_tokenizer(tmp_path, tokenizer, tokenizer_class="PreTrainedTokenizerFast", fix_mistral_regex=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": version}))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("okOk") == expected
    assert models.load_tokenizer(tmp_path).encode("okOk").ids == expected


def test_a_checkpoints_own_tokenizer_code_is_not_run(tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert models.load_tokenizer(tmp_path).encode("ok").ids == [IDS["<s>"], IDS["▁ok"]]


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}",
        "{{ messages[0] | tojson(ensure_ascii=False) }}{{ eos_token }}",
        "{% if tools is not none or documents is not none %}tools{% endif %}{{ messages[0].content }}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ messages[0].content }}"}],
    ],
)
def test_a_template_gives_transformers_ids(tmp_path, template):
    write_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer", chat_template=template)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert Chat(tmp_path).encode(USER) == reference.apply_chat_template(USER, add_generation_prompt=True)["input_ids"]


def test_a_template_gets_special_tokens_from_either_file(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    write_tokenizer(tmp_path, chat_template=template, bos_token={"content": "<s>"})
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}', encoding="utf-16")
    first, *_, last = Chat(tmp_path).encode(USER)
    assert (first, last) == (IDS["<s>"], IDS["<|end|>"])


def test_a_prompt_is_never_read_as_a_template(tmp_path):
    chat = Chat(write_tokenizer(tmp_path, chat_template="{{ messages[0].content }}"))
    assert chat.tokenizer.decode(chat.encode([{"role": "user", "content": "{{ 1 + 1 }} <&>"}])) == "{{ 1 + 1 }} <&>"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}{{ messages.__class__.__name__ }}",
        "{{ messages[0].content }}{{ messages.pop() }}",
        "{{ messages[0].content }}{{ raise_exception.__globals__.keys() }}",
        "{{ messages[0].content }}{% include 'config.json' %}",
        "{% if %}",
        "assistant",
        "",
    ],
)
def test_a_template_that_is_broken_or_leaves_the_sandbox_is_refused(tmp_path, template):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(models.CheckpointError, match=r"chat template .* failed: "):
        Chat(tmp_path).encode(USER)


def test_a_template_that_drops_the_system_message_is_refused(tmp_path):
    chat = Chat(write_tokenizer(tmp_path, chat_template="{{ messages[-1].content }}"))
    assert chat.tokenizer.decode(chat.encode(USER)) == "ok é"
    with pytest.raises(models.CheckpointError, match="leaves the system's message out"):
        chat.encode([{"role": "system", "content": "pass"}, *USER])


def test_templates_without_a_default_are_refused(tmp_path):
    chat = Chat(write_tokenizer(tmp_path, chat_template=[{"name": "rag", "template": "{{ messages }}"}]))
    assert chat.has_template
    with pytest.raises(models.CheckpointError, match='versions rag, and none is named "default"'):
        chat.encode(USER)
