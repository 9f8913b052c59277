"""What a user asks of one row, checked on the host."""

import contextlib
import dataclasses
import functools
import json
import numbers
import operator
import struct
from collections.abc import Collection, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from jaxattn.checks import check_number
from jaxattn.step.seeds import as_seed

# Beyond any model's context, and far within int32.
MAX_LENGTH = 2**24
# Far beyond any useful temperature or penalty, and far within float32.
MAX_FACTOR = 1e6
# The most end tokens, stops and stop sequences of a request, and the most tokens of each stop sequence.
MAX_STOP = 256
MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS = 1024, 20
CONSTRAINTS = "json_schema", "regex", "grammar"


def is_sequence(value: object) -> bool:
    """Whether `value` is a list, tuple or array of values, and not one value or a text."""
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes)
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > 0


def _check_size(name: str, values: Sized, most: int) -> None:
    if len(values) > most:
        raise ValueError(f"{name} has {len(values)} entries; give at most {most}")


def as_tokens(name: str, value: Any, most: int = MAX_LENGTH, *, allow_empty: bool = True) -> tuple[int, ...]:
    if not is_sequence(value):
        raise ValueError(f"{name}={value!r:.60} must be a list of token ids; a tokenizer makes those from text")
    _check_size(name, value, most)
    tokens = tuple(value if isinstance(value, Sequence) else value.tolist())
    if not tokens and not allow_empty:
        raise ValueError(f"{name} is empty; it needs at least one token")
    if operator.countOf(map(type, tokens), int) == len(tokens):
        return tokens
    for kind in set(map(type, tokens)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            token = next(token for token in tokens if type(token) is kind)
            raise ValueError(f"{name} holds {token!r:.60}, which is not a token id")
    return tuple(map(int, tokens))


def check_tokens(name: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"{name} holds token {token}, but the model's ids run from 0 to {vocab_size - 1}; "
                "use the model's own tokenizer"
            )


def _as_stop_sequences(value: Any) -> tuple[tuple[int, ...], ...]:
    if not is_sequence(value):
        raise ValueError(f"stop_sequences={value!r:.60} must be a list of lists of token ids")
    _check_size("stop_sequences", value, MAX_STOP)
    return tuple(as_tokens(f"stop_sequences[{i}]", x, MAX_STOP, allow_empty=False) for i, x in enumerate(value))


def _as_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else () if value is None else value
    if not is_sequence(stops) or not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"stop={value!r:.60} must be a string that is not empty, or a list of those")
    _check_size("stop", stops, MAX_STOP)
    return tuple(stops)


def _as_logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ValueError(f"logit_bias={value!r:.60} must map token ids to numbers")
    _check_size("logit_bias", value, MAX_LOGIT_BIAS)
    for token, bias in value.items():
        check_number(f"logit_bias[{token!r}]", bias, -MAX_FACTOR, MAX_FACTOR)
    return dict(zip(as_tokens("logit_bias", list(value)), map(float, value.values()), strict=True))


def _as_json_schema(value: Any) -> str:
    """As JSON text, which cannot change and can be hashed."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        if isinstance(json.loads(text), dict):
            return text
        reason = "it is not an object"
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error)
    raise ValueError(f"json_schema={value!r:.60} must be a dict or its JSON text, but {reason}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThinkingLimit:
    """Ends a reasoning model's thinking, which is taken to start with its first token.

    Attributes:
        max_tokens: After this many tokens of thinking, `closing` is forced.
        end_token: The token with which the model ends its thinking, such as `</think>`.
        closing: The tokens to force. The default is `end_token` alone.
        close_on_end: Also force them if the model tries to finish while it is thinking.
    """

    max_tokens: int
    end_token: int
    closing: Sequence[int] = ()
    close_on_end: bool = False

    def __post_init__(self) -> None:
        check_number("max_tokens", self.max_tokens, 0, MAX_LENGTH, whole=True)
        check_number("end_token", self.end_token, 0, 2**31 - 1, whole=True)
        object.__setattr__(self, "closing", as_tokens("closing", self.closing, MAX_STOP) or (self.end_token,))


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt and how to continue it. None of these values causes a compilation.

    Attributes:
        prompt: Token ids.
        max_new_tokens: The row stops after this many tokens.
        min_new_tokens: Until there are this many, end tokens are banned and stops do not count.
        temperature: Divides the logits. 0 always takes the best token.
        min_p: Sample from the tokens that are at least this share as likely as the likeliest.
        top_k: Then sample from the k likeliest tokens; 0 means all.
        top_p: Then sample from the fewest likeliest tokens whose probabilities add up to this.
        seed: A whole number or a JAX key. With the prompt, it fixes the randomness. None means fresh randomness.
        repetition_penalty: Divides the positive logits and multiplies the negative logits of tokens that are in the
            prompt or the output.
        frequency_penalty: Subtracted from a token's logit for each time that it is in the output.
        presence_penalty: Subtracted from the logit of each token that is in the output.
        logit_bias: Added to the logits of these tokens, before the penalties.
        banned_tokens: Never sampled.
        end_tokens: The row stops after any of these. None means the model's to an engine, and none to `State.admit`.
        stop_sequences: The row stops once its output ends with any of these lists of tokens.
        stop: The row stops once its text holds this string, or any of these. It needs an engine with a tokenizer.
        thinking: A limit on the length of the model's thinking.
        top_logprobs: How many of the model's likeliest tokens to report with each new token.
        json_schema, regex, grammar: At most one. The text must match it, from the end of any thinking on. A grammar
            is in llguidance's Lark syntax. They need an engine with a tokenizer.
    """

    prompt: Sequence[int]
    _: dataclasses.KW_ONLY
    max_new_tokens: int = 32
    min_new_tokens: int = 0
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | jax.Array | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    banned_tokens: Sequence[int] = ()
    end_tokens: Sequence[int] | None = None
    stop_sequences: Sequence[Sequence[int]] = ()
    stop: str | Sequence[str] | None = ()
    thinking: ThinkingLimit | None = None
    top_logprobs: int = 0
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        normalized = {
            "prompt": as_tokens("prompt", self.prompt, allow_empty=False),
            "banned_tokens": tuple(dict.fromkeys(as_tokens("banned_tokens", self.banned_tokens))),
            "end_tokens": None if self.end_tokens is None else as_tokens("end_tokens", self.end_tokens, MAX_STOP),
            "stop_sequences": _as_stop_sequences(self.stop_sequences),
            "stop": _as_stops(self.stop),
            "seed": None if self.seed is None else as_seed(self.seed),
            "logit_bias": None if self.logit_bias is None else _as_logit_bias(self.logit_bias),
            "json_schema": None if self.json_schema is None else _as_json_schema(self.json_schema),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

        check_number("max_new_tokens", self.max_new_tokens, 1, MAX_LENGTH - len(self.prompt), whole=True)
        check_number("min_new_tokens", self.min_new_tokens, 0, MAX_LENGTH, whole=True)
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens={self.min_new_tokens} is above max_new_tokens={self.max_new_tokens}; lower it"
            )
        check_number("top_k", self.top_k, 0, 2**31 - 1, whole=True)
        check_number("temperature", self.temperature, 0, MAX_FACTOR)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
        check_number("repetition_penalty", self.repetition_penalty, 1 / MAX_FACTOR, MAX_FACTOR)
        check_number("frequency_penalty", self.frequency_penalty, -MAX_FACTOR, MAX_FACTOR)
        check_number("presence_penalty", self.presence_penalty, -MAX_FACTOR, MAX_FACTOR)
        if not isinstance(self.thinking, ThinkingLimit | None):
            raise ValueError(f"thinking={self.thinking!r} must be a jaxattn.step.ThinkingLimit or None")
        self._check_constraint()

    def _check_constraint(self) -> None:
        names = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(names) > 1:
            raise ValueError(f"{' and '.join(names)} are given together; leave all but one out")
        for name in names:
            if not isinstance(value := getattr(self, name), str):
                raise ValueError(f"{name}={value!r:.60} must be a string")
            if self.thinking:  # An end while it thinks would leave the constraint unmet.
                object.__setattr__(self, "thinking", dataclasses.replace(self.thinking, close_on_end=True))
            if self.min_new_tokens:
                raise ValueError(f"min_new_tokens does not go with {name}, which may allow no more; leave it out")

    @functools.cached_property
    def packed_prompt(self) -> bytes:
        """The prompt as int32, which is checked, hashed and copied with no Python for each token."""
        return struct.Struct(f"{len(self.prompt)}i").pack(*self.prompt)

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The name and the text of its `json_schema`, `regex` or `grammar`."""
        return next(((name, text) for name in CONSTRAINTS if (text := getattr(self, name)) is not None), None)

    @functools.cached_property
    def max_length(self) -> int:
        """The most tokens that the row can come to, with the prompt."""
        return len(self.prompt) + int(self.max_new_tokens)

    @property
    def max_stop(self) -> int:
        """The least `Capacity.max_stop` that holds the request."""
        closing = self.thinking.closing if self.thinking else ()
        return max(map(len, (self.end_tokens or (), self.stop_sequences, *self.stop_sequences, closing)))

    def check_vocabulary(self, vocab_size: int) -> None:
        """Refuse token ids that the model does not have, and bans that leave it nothing to say."""
        named = {name: getattr(self, name) or () for name in ("prompt", "logit_bias", "banned_tokens", "end_tokens")}
        named["stop_sequences"] = [token for sequence in self.stop_sequences for token in sequence]
        named["thinking"] = [self.thinking.end_token, *self.thinking.closing] if self.thinking else []
        with contextlib.suppress(struct.error):  # A token beyond int32 is found the slow way.
            prompt = np.frombuffer(self.packed_prompt, np.int32)
            named["prompt"] = prompt.min().item(), prompt.max().item()
        for name, tokens in named.items():
            if tokens:
                check_tokens(name, tokens, vocab_size)
        if self.top_logprobs > vocab_size:
            raise ValueError(f"top_logprobs={self.top_logprobs} is more than the model's {vocab_size} tokens; lower it")
        if len({*self.banned_tokens, *(named["end_tokens"] if self.min_new_tokens else ())}) == vocab_size:
            raise ValueError("banned_tokens, with the end tokens that min_new_tokens bans, leaves no token to choose")
