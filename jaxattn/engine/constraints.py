"""Constrained decoding: llguidance follows each completion through its grammar, and says which tokens may come next."""

import copy
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jaxattn.engine.completion import FinishReason
from jaxattn.engine.text import backend_of
from jaxattn.step import Request
from jaxattn.step.decode import mask_words

# As `json.dumps` writes it. Given free whitespace, a model can go on writing nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Without this, fixed text has only the tokenizer's own spelling, which a ban or a normalizer can rule out.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'
_ACCEPT = "<|jaxattn:accept|>"
_THREADS = min(os.cpu_count() or 1, 8)  # that compute masks


class Grammars:
    """Compiles constraints for one tokenizer, and keeps the latest. It does nothing until a request has one."""

    def __init__(self, tokenizer: Any, vocab_size: int):
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiled = functools.lru_cache(maxsize=256)(self._compile)

    def check(self, request: Request) -> None:
        if request.constraint:
            self._compiled(*request.constraint)

    def start(self, request: Request) -> "Constraint | None":
        """The request's constraint, before its first token."""
        if not request.constraint:
            return None
        original = next(self._compiled(*request.constraint))
        end_tokens, is_active = request.end_tokens or (), request.thinking is None
        return Constraint(original.deep_copy(), id(original), self._vocabulary, end_tokens, is_active)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        """End tokens vary by request, so llguidance gets one of its own, which the mask then leaves out."""
        backend = copy.deepcopy(backend_of(self._tokenizer))
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_ACCEPT])
        size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
        try:
            return _llguidance().LLTokenizer(backend.to_str(), n_vocab=size, eos_token=backend.token_to_id(_ACCEPT))
        except ValueError as error:
            way_out = "constraints need a tokenizer that is byte-level or has byte fallback"
            raise ValueError(f"llguidance cannot use this tokenizer ({error!s:.200}); {way_out}") from None

    def _compile(self, name: str, text: str) -> Iterator[Any]:
        """Matchers to copy, in turn. Copies of one share a lock, so each thread needs its own, made when first used."""
        more = (self._matcher(name, text) for _ in range(_THREADS - 1))
        return itertools.cycle(itertools.chain([self._matcher(name, text)], more))

    def _matcher(self, name: str, text: str) -> Any:
        limits = _llguidance().LLParserLimits(verbose_errors=False)
        grammar = _llguidance().LLMatcher.grammar_from_lark(_as_lark(name, text) + _ANY_SPELLING)
        matcher = _llguidance().LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only here, such as a grammar that nothing matches.
        if matcher.is_error():
            # llguidance quotes the grammar that we made, and a place in it means something only if the user wrote it.
            cause = re.split(r"\n +\d+ \| ", matcher.get_error())[0]
            cause = cause if name == "grammar" else cause.removeprefix("at 1(8): ")
            raise ValueError(f"{name}={text!r:.60} cannot be used: {cause:.500}")
        return matcher


def _as_lark(name: str, text: str) -> str:
    if name == "regex":
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
            raise ValueError(f"regex={text!r:.60} ends in a lone backslash; write two to match one")
        return f"start: /{_llguidance().regex_to_lark(text, '')}/"
    if name == "json_schema":
        schema = json.loads(text)
        if isinstance(style := schema.get("x-guidance", {}), dict):
            # llguidance would insist on our separators even amid free whitespace.
            is_free = style.get("whitespace_flexible") or style.get("whitespace_pattern")
            schema["x-guidance"] = style if is_free else _JSON_STYLE | style
        return f"start: %json {json.dumps(schema)}"
    return text


@dataclasses.dataclass
class Constraint:
    """Where one completion stands in its grammar.

    Attributes:
        lock: Equal for matchers that cannot compute their masks at the same time.
        vocabulary: llguidance's tokenizer. `matcher` allows its end token when the text so far is a whole match.
        is_active: False while the model thinks, which it does freely.
    """

    matcher: Any
    lock: int
    vocabulary: Any
    end_tokens: Sequence[int]
    is_active: bool
    last_mask: np.ndarray | None = None

    def push(self, token: int) -> None:
        if self.is_active and token not in self.end_tokens:
            self.matcher.consume_token(token)

    def set_end_tokens(self, mask: np.ndarray) -> None:
        """In a row of the mask that `matcher` has filled, put the request's end tokens in place of llguidance's."""
        self.last_mask, words, accept = mask, mask.data, self.vocabulary.eos_token
        may_end = words[accept // 32] >> accept % 32 & 1 and not self.matcher.is_error()
        words[accept // 32] &= ~(1 << accept % 32)
        for token in self.end_tokens:
            word, bit = divmod(token, 32)
            is_allowed = may_end or (words[word] >> bit & 1 and self._ends_the_grammar(token))
            words[word] = words[word] & ~(1 << bit) | is_allowed << bit

    def _ends_the_grammar(self, token: int) -> bool:
        """A grammar can name a special token, such as `<|im_end|>`, as its last."""
        ending = [token, self.vocabulary.eos_token]
        return self.vocabulary.is_special_token(token) and self.matcher.validate_tokens(ending) == len(ending)

    def explain_no_token(self) -> FinishReason:
        """Why the row was left with nothing to sample."""
        if self.last_mask is None or self.last_mask.any():
            return "nan"
        return "stop_sequence" if self.matcher.is_accepting() and not self.matcher.is_error() else "constraint"


def token_mask(constraints: Mapping[int, Constraint], batch: int, vocab_size: int) -> np.ndarray:
    """The step's `token_mask` for the constraints of some rows. The other rows may take any token."""
    active = {row: constraint for row, constraint in constraints.items() if constraint.is_active}
    words = mask_words(max((constraint.vocabulary.vocab_size for constraint in active.values()), default=vocab_size))
    mask = np.full((batch, words), -1, np.int32)
    if active:
        # Each thread takes a run of the list.
        matchers = [(active[row].matcher, row) for row in sorted(active, key=lambda row: active[row].lock)]
        _llguidance().numpy.fill_next_token_bitmask_par(_executor(), matchers, mask)
    unsigned = mask.view(np.uint32)
    for row, constraint in active.items():
        constraint.set_end_tokens(unsigned[row])
    return mask[:, : mask_words(vocab_size)]


@functools.cache
def _executor() -> Any:
    return _llguidance().LLExecutor(_THREADS)


def _llguidance() -> ModuleType:
    try:
        import llguidance.numpy
    except ModuleNotFoundError as error:
        way_out = "install jaxattn[constraints]"
        raise ModuleNotFoundError(f"json_schema, regex and grammar need llguidance: {way_out}") from error
    return llguidance
