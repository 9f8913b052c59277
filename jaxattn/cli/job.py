"""Running `jaxattn generate`: loading the models, and handing the prompts to the engine."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import Completion, beam_search, generate, models
from jaxattn.cli.arguments import as_flags, given
from jaxattn.cli.programs import keep_compiled_programs
from jaxattn.cli.prompts import Prompt, located
from jaxattn.cli.reader import read_prompts
from jaxattn.cli.requests import encode, request_options
from jaxattn.cli.summary import summary
from jaxattn.cli.writer import Writer
from jaxattn.engine.requests import check_samples
from jaxattn.engine.sizing import MAX_UNDECLARED_LENGTH
from jaxattn.engine.text import TextStream
from jaxattn.models.chat import Chat
from jaxattn.models.loading import load_context
from jaxattn.models.sampling import load_sampling_options
from jaxattn.step import Drafter, DraftModel, PromptLookup

_FAILURES = {
    "nan": "the model gave NaN logits in {} of the completions; try --dtype float32",
    "constraint": "the constraint allowed no further token in {} of the completions; simplify it",
}


def run_job(args: argparse.Namespace, writer: Writer) -> None:
    """Everything that needs no weights comes first, so that a mistake is refused before they are downloaded."""
    writer.prompts = prompts = read_prompts(args.file) if args.file else [Prompt(args.prompt)]
    with as_flags("samples"):
        check_samples(args.samples or 1, len(prompts))
    if args.beams:
        options = _beam_options(prompts, args)
    else:
        options = request_options(prompts, args, load_sampling_options(args.model))
    options |= given(args, "cache_dtype", "max_batch", "max_length", "pages", "samples", "batch_invariant")
    chat = Chat(args.model, args.max_length or load_context(args.model) or MAX_UNDECLARED_LENGTH)
    tokens, tokenizer = [encode(prompt, chat, args) for prompt in prompts], chat.tokenizer

    keep_compiled_programs()
    dtype = jnp.dtype(args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16"))
    drafter = _drafter(args, tokenizer, dtype)
    model = models.load(args.model, dtype=dtype)
    _check_vocabulary(tokenizer, model.vocab_size, args.model)

    if sys.stderr.isatty():
        print("[compiling, which can take a minute]", file=sys.stderr)
    with _naming_lines(prompts), as_flags("max_length", "max_batch", "pages", "samples", "beams"):
        if args.beams:
            completions = _best_beams(model, tokens, tokenizer, writer, options)
        else:
            progress = not sys.stdout.isatty()  # A bar and text on one terminal would garble each other.
            completions = generate(
                model, tokens, tokenizer=tokenizer, draft=drafter, on_update=writer.update, progress=progress, **options
            )
    print(summary(completions, tokens, model, dtype, args), file=sys.stderr)
    for reason, message in _FAILURES.items():
        if failed := sum(completion.finish_reason == reason for completion in completions):
            raise ValueError(message.format(failed))


def _beam_options(prompts: Sequence[Prompt], args: argparse.Namespace) -> dict[str, Any]:
    for prompt in prompts:
        with located(prompt.place):
            if prompt.options:
                raise ValueError(f'--beams does not go with a line\'s "{min(prompt.options)}"; leave one of them out')
    return given(args, "beams", "max_new_tokens")


def _best_beams(
    model: models.Decoder, prompts: Sequence[list[int]], tokenizer: Any, writer: Writer, options: dict[str, Any]
) -> list[Completion]:
    def write(index: int, beams: list[Completion]) -> None:
        stream = TextStream(tokenizer, prompts[index])
        for token in beams[0].tokens:
            stream.push(token)
        stream.finish()
        writer.update(index, dataclasses.replace(beams[0], text=stream.text))

    return [best for best, *_ in beam_search(model, prompts, on_update=write, **options)]


def _drafter(args: argparse.Namespace, tokenizer: Any, dtype: jnp.dtype) -> Drafter | None:
    length = {"length": args.draft_length} if args.draft_length else {}
    if args.lookup:
        return PromptLookup(**length)
    if args.draft is None:
        return None
    if models.load_tokenizer(args.draft).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"--draft {args.draft} has another tokenizer than {args.model}; use a model of its family")
    return DraftModel(models.load(args.draft, dtype=dtype), **length)


def _check_vocabulary(tokenizer: Any, vocab_size: int, name: str) -> None:
    """Embeddings are often padded and tokenizers often gain a few tokens, but a large gap means a mix-up of files."""
    if abs((size := tokenizer.get_vocab_size()) - vocab_size) > max(1024, vocab_size // 10):
        raise ValueError(
            f"{name}: tokenizer.json has {size} tokens, but config.json gives vocab_size={vocab_size}; "
            "use the model's own tokenizer.json"
        )


@contextlib.contextmanager
def _naming_lines(prompts: Sequence[Prompt]) -> Iterator[None]:
    """The engine refuses a prompt by its index, and the user knows it by its line."""
    try:
        yield
    except ValueError as error:
        if not (found := re.fullmatch(r"prompts\[(\d+)\]: (.*)", str(error), re.DOTALL)):
            raise
        with located(prompts[int(found[1])].place):
            raise ValueError(found[2]) from error
