"""Turning a job's prompts and options into checked requests."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxattn.checks import check_number
from jaxattn.step import Model, Request, seeds
from jaxattn.step.feed import check_model
from jaxattn.step.request import MAX_STOP, as_tokens, is_sequence

MAX_SAMPLES, MAX_COMPLETIONS = 2**20, 2**24  # of a prompt, and of a job


def make_requests(prompts: Sequence[Sequence[int]], options: Mapping[str, Any]) -> list[Request]:
    """A request for each prompt, from options that have one value for all or one for each."""
    if not is_sequence(prompts):
        raise ValueError(f"prompts={prompts!r:.60} must be a list of prompts, each a list of token ids")
    known = [field.name for field in dataclasses.fields(Request) if field.kw_only]
    if unknown := options.keys() - known:
        raise TypeError(f"{min(unknown)} is not an option; the options of a request are {', '.join(known)}")
    each = {name: value for name, value in options.items() if _is_per_prompt(name, value, len(prompts))}
    for name, values in each.items():
        if len(values) != len(prompts):
            raise ValueError(f"{name} has {len(values)} values for {len(prompts)} prompts; give one, or one for each")
    if "seed" not in each and options.get("seed") is not None:
        each["seed"] = seeds.spawn(options["seed"], len(prompts))

    requests = []
    for index, prompt in enumerate(prompts):
        with naming(index):
            requests.append(Request(prompt, **{**options, **{name: values[index] for name, values in each.items()}}))
    return requests


def for_model(request: Request, model: Model, max_length: int) -> Request:
    """The request with the model's end tokens if it names none. Refuses one that the model cannot continue."""
    if len(request.prompt) >= max_length:
        raise ValueError(
            f"the prompt has {len(request.prompt)} tokens, which leaves no room under max_length={max_length}; shorten "
            "it, or raise max_length, which by default is the model's context or what the pages can hold"
        )
    if request.end_tokens is None:
        check_model(model, ["end_tokens"])
        request = copy.copy(request)  # `dataclasses.replace` would check every token of the prompt again.
        object.__setattr__(request, "end_tokens", as_tokens("end_tokens", model.end_tokens, MAX_STOP))
    request.check_vocabulary(model.vocab_size)
    return request


def check_samples(samples: int, prompts: int) -> None:
    check_number("samples", samples, 1, MAX_SAMPLES, whole=True)
    if prompts * int(samples) > MAX_COMPLETIONS:
        raise ValueError(f"{samples=} of {prompts} prompts are more than {MAX_COMPLETIONS} completions; split the job")


@contextlib.contextmanager
def naming(index: int) -> Iterator[None]:
    """Puts a prompt's index in front of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"prompts[{index}]: {error}") from None


def _is_per_prompt(name: str, value: Any, prompts: int) -> bool:
    if not is_sequence(value) or (name == "seed" and seeds.is_key(value)):
        return False
    first = itertools.islice(value, prompts)
    if name == "stop_sequences":
        return any(is_sequence(item) and (len(item) == 0 or is_sequence(item[0])) for item in first)
    is_list = name in ("banned_tokens", "end_tokens", "stop")
    return not is_list or any(item is None or is_sequence(item) for item in first)
