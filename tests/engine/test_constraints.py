import json
import re
import sys
from unittest import mock

import jsonschema
import numpy as np
import pytest

from jaxattn import Engine
from jaxattn.engine import constraints
from jaxattn.engine.report import PendingReports
from jaxattn.step import PromptLookup, Request, ThinkingLimit
from tests.engine.test_engine import SIZES, drain
from tests.models.chain import IDS, PIECES, byte_level_tokenizer, llama2_tokenizer
from tests.step.fixtures import expect_no_compilation
from tests.step.toys import STATES, Toy, assert_greedy

END = IDS["</s>"]
# It has more tokens than the tokenizer, and likes those that close a value, so that most texts end.
TABLE = np.random.default_rng(0).normal(0, 1, (STATES, len(PIECES) + 21)).astype(np.float32)
TABLE[:, [END, *(IDS[f"<0x{byte:02X}>"] for byte in b'"]},')]] += 3
TOY = Toy(TABLE, windows=(None,), end_tokens=(END,))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 170},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"enum": ["yes", "猫", None, 3]},
    {"type": "array", "items": {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 99}, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": 'a"b'}, {"type": "null"}], "items": False, "minItems": 2},
    {"anyOf": [{"type": "null"}, record(x={"type": "boolean"})]},
    record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}, "$ref": "#/$defs/tree"},
    {"type": "object"},
]


@pytest.fixture(scope="module")
def engine():
    engine = Engine(TOY, tokenizer=llama2_tokenizer(), draft=PromptLookup(), **SIZES | {"max_batch": 16})
    engine.generate([[5]], max_new_tokens=1)
    return engine


def test_sampled_completions_fit_their_schemas(engine):
    with expect_no_compilation():
        options = {"samples": 17, "temperature": 1.0, "max_new_tokens": 60, "seed": 0}
        completions = engine.generate([[IDS["a"]]] * len(SCHEMAS), json_schema=SCHEMAS, **options)
    assert {x.finish_reason for x in completions} <= {"end_token", "length"}
    for index, schema in enumerate(SCHEMAS):
        texts = {x.text for x in completions[17 * index : 17 * index + 17] if x.finish_reason == "end_token"}
        assert texts
        for text in texts:
            jsonschema.validate(json.loads(text), schema)


def test_constrained_rows_leave_the_others_alone_and_go_on_after_a_release(engine):
    free = Request([7, 8] * 5, max_new_tokens=40, end_tokens=(), banned_tokens=range(4, len(TABLE[0])))
    grammar = '%llguidance {}\nstart: pair\npair: "(" pair ")" | "((ok))"'
    ids = [engine.add(x)[0] for x in (free, Request([9], regex="[a-f]{12}( ok)+"), Request([9], grammar=grammar))]
    for _ in range(5):
        engine.poll()
    engine.release()
    free_result, matched, nested = map(drain(engine).get, ids)
    assert_greedy(TOY, [free], [free_result])
    assert free_result.drafted > 0 == matched.drafted
    assert re.fullmatch("[a-f]{12}( ok)+", matched.text)
    assert re.fullmatch(r"(\(+)ok\)+", nested.text)[1] == "(" * nested.text.count(")")


def test_the_samplers_logprob_is_among_the_allowed_tokens(engine):
    [completion] = engine.generate([[9]], regex="[XY]", temperature=1.0)
    logits = TOY.reference_logits([9])
    expected = logits[completion.tokens[0]] - np.logaddexp(*logits[[IDS["<0x58>"], IDS["<0x59>"]]])
    assert completion.sampler_logprobs == pytest.approx([expected, 0], abs=1e-5)


def test_a_requests_own_end_tokens_come_only_after_a_whole_match(engine):
    ends, bias = [[IDS["b"]], [], [IDS["<|end|>"]]], {IDS["b"]: 50.0}
    ordinary, none, special = engine.generate([[9]] * 3, regex="[ab]{3}c", end_tokens=ends, logit_bias=bias)
    assert IDS["b"] not in ordinary.tokens[:-1]
    assert [(len(x.tokens), x.finish_reason) for x in (ordinary, none, special)] == [
        (5, "end_token"),
        (4, "stop_sequence"),
        (5, "end_token"),
    ]
    assert (none.text, special.text) == ("bbbc", "bbbc")


def test_a_constraint_starts_when_thinking_ends(engine):
    thinking = ThinkingLimit(max_tokens=3, end_token=IDS[":"], closing=[IDS[";"], IDS[":"]])
    [completion] = engine.generate([[9]], regex="[0-9]{2}", thinking=thinking, logit_bias={IDS["z"]: 50.0})
    assert re.fullmatch("zzz;:[0-9]{2}", completion.text)


def test_an_end_while_thinking_leads_on_to_the_constraint(engine):
    thinking = ThinkingLimit(max_tokens=9, end_token=IDS[":"])
    [completion] = engine.generate([[9]], regex="[0-9]{2}", thinking=thinking, logit_bias={END: 50.0})
    assert re.fullmatch(":[0-9]{2}", completion.text)


def test_fixed_text_may_be_spelled_otherwise_than_the_tokenizer_would(engine):
    texts = ["ok ok", "<s>a/b", "a▁b\n"]
    completions = engine.generate([[9]] * 3, regex=texts, banned_tokens=[IDS["ok"], IDS["▁ok"]])
    assert [(x.text, x.finish_reason) for x in completions] == [(text, "end_token") for text in texts]


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_error_while_a_step_is_queued_in_the_background_loses_nothing(engine, error):
    request = Request([9], regex="[a-f]{12}", temperature=1.0, seed=0)
    [alone] = engine.add(request)
    expected, [id] = drain(engine)[alone], engine.add(request)
    for _ in range(3):
        engine.poll()
    with mock.patch.object(PendingReports, "wait", side_effect=error), pytest.raises(error):
        engine.poll()
    assert drain(engine)[id].tokens == expected.tokens


def test_a_grammar_that_gives_up_says_so(engine, monkeypatch):
    monkeypatch.setattr(constraints.Constraint, "push", lambda self, token: self.matcher.consume_token(IDS["z"]))
    [completion] = engine.generate([[9]], regex="a*b")
    assert (len(completion.tokens), completion.finish_reason) == (1, "constraint")


def test_a_byte_level_tokenizer_allows_a_token_that_ends_inside_a_character():
    tokenizer = byte_level_tokenizer()
    tokenizer.enable_padding(direction="left", length=16)  # as a trainer may leave it
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id("</s>")
    constraint = constraints.Grammars(tokenizer, size).start(Request([0], regex=";é", end_tokens=[end]))
    bits = np.unpackbits(constraints.token_mask({1: constraint}, 2, size).copy().view(np.uint8), 1, size, "little")
    assert bits[0].all()
    assert {*map(tokenizer.id_to_token, np.flatnonzero(bits[1]))} == {";", ";Ã"}


def is_a_whole_match(text, **options):
    """Whether the masks allow the tokens of `text`, and then the end token `</s>`."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|end|>"])
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id("</s>")
    constraint = constraints.Grammars(tokenizer, size).start(Request([0], end_tokens=[end], **options))
    for token in [*tokenizer.encode(text).ids, end]:
        if not int(constraints.token_mask({0: constraint}, 1, size)[0, token // 32]) >> token % 32 & 1:
            return False
        constraint.push(token)
    return True


@pytest.mark.parametrize("style", [{}, {"whitespace_flexible": True}, {"whitespace_pattern": r"[ \n]{1,4}"}])
def test_json_is_spaced_as_json_dumps_does_unless_the_schema_frees_whitespace(style):
    schema, value = {"type": "object", "x-guidance": style}, {"a": 1, "b": [2, 3]}
    texts = json.dumps(value), json.dumps(value, separators=",:"), json.dumps(value, indent=1)
    assert [is_a_whole_match(text, json_schema=schema) for text in texts] == [True, bool(style), bool(style)]


def test_a_grammar_may_name_the_end_token_but_only_as_its_last():
    assert is_a_whole_match("ab", grammar='start: "ab" </s>')
    assert is_a_whole_match("a<|end|>b", grammar='start: "a" <|end|> "b"')
    assert not is_a_whole_match("a", grammar='start: "a" </s> "b"')
    assert not is_a_whole_match("a", grammar='start: "ab" </s>')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "strng"}}, "json_schema=.*cannot be used.*strng"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, r'cannot be used: failed .*uniqueItems"\]$'),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be used"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "cannot be used"),
        ({"json_schema": "{'type': 'string'}"}, "must be a dict or its JSON text"),
        ({"json_schema": {"const": {1}}}, "must be a dict or its JSON text"),
        ({"regex": "(a"}, r"regex='\(a' cannot be used"),
        ({"regex": "a\\"}, "ends in a lone backslash"),
        ({"regex": re.compile("a")}, "must be a string"),
        ({"grammar": "start: missing"}, r'grammar=.*cannot be used: at 1\(8\): unknown name: "missing"$'),
        ({"regex": "a", "grammar": "b"}, "regex and grammar are given together"),
        ({"regex": "a", "min_new_tokens": 2}, "min_new_tokens does not go with regex"),
    ],
)
def test_a_bad_constraint_is_refused_by_add(engine, options, message):
    with pytest.raises(ValueError, match="(?s)" + message):
        engine.add(Request([9], **options))
    assert not engine.is_busy


def test_a_constraint_names_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match="regex needs a tokenizer"):
        Engine(TOY, **SIZES).add(Request([9], regex="a"))
    monkeypatch.setitem(sys.modules, "llguidance.numpy", None)
    with pytest.raises(ModuleNotFoundError, match=r"install jaxattn\[constraints\]"):
        Engine(TOY, tokenizer=llama2_tokenizer(), **SIZES).add(Request([9], regex="a"))
