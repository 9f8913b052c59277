"""Scoring a given continuation, as the host follows it."""

import dataclasses
import math
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

from jaxattn.engine.completion import Completion, FinishReason, snapshot
from jaxattn.engine.report import Report
from jaxattn.engine.requests import make_requests, naming
from jaxattn.step import Request
from jaxattn.step.admission import Admission
from jaxattn.step.request import as_tokens, check_tokens, is_sequence


@dataclasses.dataclass(frozen=True)
class Text:
    """A continuation to score, after the prompt of `request`."""

    request: Request
    continuation: tuple[int, ...]

    def check(self, vocab_size: int, max_length: int) -> None:
        self.request.check_vocabulary(vocab_size)
        check_tokens("its continuation", self.continuation, vocab_size)
        if (length := len(self.request.prompt) + len(self.continuation)) > max_length:
            raise ValueError(
                f"with its continuation it has {length} tokens, which is more than max_length={max_length}; shorten "
                "it, or raise max_length, which by default is the model's context or what the pages can hold"
            )


def make_texts(
    prompts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]], top_logprobs: Any
) -> list[Text]:
    if not is_sequence(continuations):
        raise ValueError(f"continuations={continuations!r:.60} must be a list with a list of token ids for each prompt")
    if is_sequence(prompts) and len(prompts) != len(continuations):
        raise ValueError(f"there are {len(continuations)} continuations for {len(prompts)} prompts; give one for each")
    given = []
    for index, continuation in enumerate(continuations):
        with naming(index):
            given.append(as_tokens("its continuation", continuation))
    options = {"max_new_tokens": [max(len(tokens), 1) for tokens in given], "top_logprobs": top_logprobs}
    return list(map(Text, make_requests(prompts, options), given))


@dataclasses.dataclass(eq=False, slots=True)
class Scored:
    """The `Task` of one `Text`. Its completion gains the continuation's tokens as they are scored.

    Attributes:
        as_generated: Under a rotary variant that depends on the length, turn each token as generating it would. The
            other way is a dense pass's, in which all turn by the length of the whole.
        on_change: Called with `id` whenever the completion grows or finishes.
    """

    id: int
    text: Text
    as_generated: bool
    asked_at: float
    on_change: Callable[[int], object]
    completion: Completion = dataclasses.field(default_factory=Completion)
    constraint: None = None

    def __post_init__(self) -> None:
        if not self.text.continuation:
            self.finish("length")

    @property
    def is_finished(self) -> bool:
        return self.completion.finish_reason is not None

    @property
    def request(self) -> Request:
        return self.text.request

    def snapshot(self) -> Completion:
        return snapshot(self.completion, None)

    def admit(self) -> tuple[Admission, MutableSequence[int]]:
        request, prompt = self.request, self.request.prompt
        tokens = [*prompt, *self.text.continuation]
        if not self.as_generated:
            request = dataclasses.replace(request, prompt=tokens[:-1], max_new_tokens=1)
        # A token's score comes from the hidden state before it, which a cached page does not have.
        start, output = len(prompt), tokens[len(request.prompt) :]
        most_reused = start + len(self.completion.tokens) - 1
        return Admission(request, output=output, is_held=True, most_reused=most_reused, score_from=start), tokens

    def collect(self, report: Report, slot: int, now: float) -> None:
        scores, completion, done = report.scores, self.completion, len(self.completion.tokens)
        first, count = scores.first.item(slot), scores.counts.item(slot)
        if not count or first + count <= done:  # After a preemption, it scores some tokens again.
            return
        start, top = scores.starts.item(slot), self.request.top_logprobs
        new = slice(start + done - first, start + count)
        completion.tokens += self.text.continuation[done : first + count]
        completion.logprobs += scores.logprobs.chosen[new].tolist()
        if top:
            completion.top_tokens += scores.logprobs.top_tokens[new, :top].tolist()
            completion.top_logprobs += scores.logprobs.top[new, :top].tolist()
        reused = report.reused[slot]
        completion.cached, completion.seconds = min(completion.cached, reused) if done else reused, now - self.asked_at
        if len(completion.tokens) == len(self.text.continuation):
            self.finish("nan" if any(map(math.isnan, completion.logprobs)) else "length")
        self.on_change(self.id)

    def finish(self, reason: FinishReason) -> None:
        self.completion.finish_reason = reason
