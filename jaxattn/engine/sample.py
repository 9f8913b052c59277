"""Samples: the program that draws their tokens on the device, and each one as the host follows it."""

import dataclasses
from collections.abc import Callable, MutableSequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.engine.completion import Completion, FinishReason, snapshot
from jaxattn.engine.constraints import Constraint, Grammars
from jaxattn.engine.report import Report
from jaxattn.engine.text import TextStream
from jaxattn.step import Drafter, Emitted, Model, Relaxed, Request, State, Status
from jaxattn.step.admission import Admission
from jaxattn.step.decode import Forward, choose_tokens, run_model, step_width
from jaxattn.step.logprobs import Sum, float_sum, invariant_sum
from jaxattn.step.request import MAX_TOP_LOGPROBS
from jaxattn.step.score import Scores, score_rows

_REASONS: dict[int, FinishReason] = {
    Status.END_TOKEN: "end_token",
    Status.STOP_SEQUENCE: "stop_sequence",
    Status.LENGTH: "length",
    Status.NAN: "nan",
}


class Gains(NamedTuple):
    """The tokens that a call gave all its rows, end to end, with their entries of `Emitted`.

    What every row reads is in lists, which are quicker to slice than arrays.

    Attributes:
        starts: Where each row's tokens start, and then where the last row's end.
        drafted: A step's drafts, at its first token.
        accepted: Whether each token is a draft.
    """

    starts: list[int]
    tokens: list[int]
    logprobs: list[float]
    sampler_logprobs: list[float]
    top_tokens: np.ndarray
    top_logprobs: np.ndarray
    drafted: list[int]
    accepted: list[bool]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """The `Program` whose rows are samples, or texts to score."""

    model: Model
    drafter: Drafter | None
    relaxed: Relaxed | None
    batch_invariant: bool = dataclasses.field(metadata={"static": True})

    @property
    def sum(self) -> Sum:
        return invariant_sum if self.batch_invariant else float_sum

    def begin(self, state: State, *, prefill: bool) -> tuple[State, Forward, jax.Array]:
        return run_model(self.model, state, self.drafter, prefill=prefill)

    def score(self, state: State, begun: Forward, hidden: jax.Array) -> Scores:
        return score_rows(self.model, state, begun, hidden, self.sum)

    def end(self, state: State, begun: Forward, hidden: Any, token_mask: jax.Array) -> tuple[State, Emitted]:
        model, drafter = self.model, self.drafter
        return choose_tokens(model, state, drafter, begun, hidden, token_mask, relaxed=self.relaxed, add=self.sum)

    def blank_output(self, batch: int) -> Emitted:
        return Emitted.nothing((batch,), step_width(self.drafter), MAX_TOP_LOGPROBS)

    @staticmethod
    def read(emitted: Any) -> Gains:
        row, step, column = np.nonzero(emitted.tokens.swapaxes(0, 1) >= 0)
        new = step, row, column
        return Gains(
            starts=np.searchsorted(row, np.arange(emitted.tokens.shape[1] + 1)).tolist(),
            tokens=emitted.tokens[new].tolist(),
            logprobs=emitted.logprobs[new].tolist(),
            sampler_logprobs=emitted.sampler_logprobs[new].tolist(),
            top_tokens=emitted.top_tokens[new],
            top_logprobs=emitted.top_logprobs[new],
            drafted=(emitted.drafted[step, row] * (column == 0)).tolist(),
            accepted=(column < emitted.accepted[step, row]).tolist(),
        )


@dataclasses.dataclass(eq=False, slots=True)
class Sample:
    """The `Task` of one completion. It finds the stops that the device does not know of.

    Attributes:
        on_change: Called with `id` whenever the completion grows or finishes.
    """

    id: int
    request: Request
    seed: int
    stream: int
    tokenizer: Any
    grammars: Grammars
    asked_at: float
    on_change: Callable[[int], object]
    completion: Completion = dataclasses.field(default_factory=Completion)
    _thinking_cursor: int = 0
    # These are kept only while it has a row, so that a large job takes little memory.
    _tokens: MutableSequence[int] = dataclasses.field(default_factory=list)
    _text: TextStream | None = None
    constraint: Constraint | None = None

    @property
    def is_finished(self) -> bool:
        return self.completion.finish_reason is not None

    def snapshot(self) -> Completion:
        return snapshot(self.completion, self._text)

    def admit(self) -> tuple[Admission, MutableSequence[int]]:
        request = self.request
        admission = Admission(request, self.seed, self.stream, tuple(self.completion.tokens), self._thinking_cursor)
        self._tokens = admission.tokens()
        if self.tokenizer is not None and self._text is None:
            self._text = TextStream(self.tokenizer, request.prompt, request.stop or (), request.min_new_tokens)
        self.constraint = self.constraint or self.grammars.start(request)
        return admission, self._tokens

    def collect(self, report: Report, slot: int, now: float) -> None:
        """This runs for every row after every call, so it does only what the request needs."""
        gains, completion, request = report.output, self.completion, self.request
        start, stop, reason = gains.starts[slot], gains.starts[slot + 1], _REASONS.get(report.status[slot])
        if start == stop and not reason:
            return
        before, reused = len(completion.tokens), report.reused[slot]
        if reason == "nan" and self.constraint:
            reason = self.constraint.explain_no_token()
        if self._text or self.constraint or request.stop_sequences:
            reason = self._extend_to_stop(gains.tokens[start:stop]) or reason
        else:
            completion.tokens += gains.tokens[start:stop]
        new = slice(start, start + len(completion.tokens) - before)
        self._tokens.extend(gains.tokens[new])
        completion.logprobs += gains.logprobs[new]
        completion.sampler_logprobs += gains.sampler_logprobs[new]
        if top := request.top_logprobs:
            completion.top_tokens += gains.top_tokens[new, :top].tolist()
            completion.top_logprobs += gains.top_logprobs[new, :top].tolist()
        if not before or reused < completion.cached:
            completion.cached = reused
        if drafted := sum(gains.drafted[new]):
            completion.drafted += drafted
            completion.accepted += sum(gains.accepted[new])
        completion.seconds, self._thinking_cursor = now - self.asked_at, report.thinking_cursor[slot]
        if self.constraint and request.thinking:
            self.constraint.is_active = self._thinking_cursor == len(request.thinking.closing)
        if reason:
            self.finish(reason)
        self.on_change(self.id)

    def finish(self, reason: FinishReason) -> None:
        self.completion.finish_reason = reason
        if self._text:
            self._text.finish()
        if self.tokenizer is not None:
            self.completion.text = self._text.text if self._text else ""
        self._tokens, self._text, self.constraint = [], None, None

    def _extend_to_stop(self, tokens: list[int]) -> FinishReason | None:
        """Add tokens one by one, up to any that completes a stop."""
        for token in tokens:
            self.completion.tokens.append(token)
            if self.constraint:
                self.constraint.push(token)
            if (self._text and self._text.push(token)) or (self.request.stop_sequences and self._ends_with_stop()):
                return "end_token" if token in (self.request.end_tokens or ()) else "stop_sequence"
        return None

    def _ends_with_stop(self) -> bool:
        request, output = self.request, self.completion.tokens
        stops = request.stop_sequences if len(output) >= request.min_new_tokens else ()
        return any(stop[-1] == output[-1] and tuple(output[-len(stop) :]) == stop for stop in stops)
