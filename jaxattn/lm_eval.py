"""The `jaxattn` model of lm-evaluation-harness. Importing this registers it, and running this runs the harness."""

import collections
import dataclasses
import inspect
import os
import random
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, maybe_truncate, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxattn import Completion, Engine, models
from jaxattn.cache.dtypes import dtype_name
from jaxattn.engine import sizing
from jaxattn.engine.requests import make_requests
from jaxattn.models.files import Checkpoint
from jaxattn.models.tokenizer import read_tokenizer
from jaxattn.step import Model, Request, seeds

__all__ = ["JaxattnLM"]

# For the arguments of the harness's other models that change the results.
_WAYS_OUT = {
    "revision": "fetch it with huggingface_hub.snapshot_download, and give its folder as pretrained",
    "max_gen_toks": "give it in --gen_kwargs",
}


@register_model("jaxattn")
class JaxattnLM(TemplateLM):
    """Runs the harness's requests on an `Engine`. It tokenizes and truncates as the harness's `hf` model does.

    Args:
        pretrained: A name on the hub, a folder, or any `jaxattn.step.Model`.
        tokenizer: A name, a folder, or one of transformers' tokenizers. The default is that of `pretrained`.
        dtype: Of the weights that it loads.
        max_length: The most tokens that the model sees at once. The default is its context.
        add_bos_token: Whether a text starts with the tokenizer's first token. By default the tokenizer decides.
        device, batch_size, max_batch_size, trust_remote_code: The harness may pass these to any model, and they are
            ignored. The engine chooses for itself, and no code of a checkpoint's is run.
        engine_options: The keywords of `Engine`, such as `cache_dtype` and `max_batch`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Model,
        tokenizer: Any = None,
        dtype: DTypeLike = "bfloat16",
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        device: object = None,
        batch_size: object = None,
        max_batch_size: object = None,
        trust_remote_code: object = None,
        **engine_options: Any,
    ):
        super().__init__()
        if unknown := engine_options.keys() - inspect.signature(Engine).parameters.keys():
            way_out = _WAYS_OUT.get(min(unknown), "leave it out")
            raise TypeError(f"{min(unknown)} is not an argument of the jaxattn model or of Engine; {way_out}")
        self._add_bos_token, dtype = add_bos_token, "bfloat16" if dtype == "auto" else dtype
        if tokenizer is None and not isinstance(tokenizer := pretrained, str | os.PathLike):
            raise ValueError(f"pretrained is a {type(pretrained).__name__}, which has no tokenizer; pass tokenizer=")
        is_named = isinstance(tokenizer, str | os.PathLike)
        self.tokenizer = read_tokenizer(Checkpoint(tokenizer)) if is_named else tokenizer
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"tokenizer is a {type(tokenizer).__name__}; give a name, a folder or one of transformers'"
            )
        if self.prefix_token_id is None:
            raise ValueError(
                f"tokenizer={tokenizer!s:.60} has no bos_token or eos_token to put before a text; "
                "name one in its tokenizer_config.json"
            )
        if is_named and add_bos_token:  # As in the `hf` model, a tokenizer that the caller made is left as it is.
            self.tokenizer.add_bos_token = True
        self._tokenizer_name = os.fspath(tokenizer) if is_named else tokenizer.name_or_path
        model = models.load(pretrained, dtype=dtype) if isinstance(pretrained, str | os.PathLike) else pretrained
        self.max_length = sizing.context_of(model, max_length) or sizing.DEFAULT_LENGTH
        # The last token of a text is scored but never seen.
        self.engine = Engine(model, max_length=self.max_length + 1, tokenizer=self.tokenizer, **engine_options)
        self._info = {"cache_dtype": dtype_name(self.engine._capacity.cache_dtype), "backend": jax.default_backend()}
        self._info |= {"model_dtype": str(model.dtype)} if isinstance(model, models.Decoder) else {}

    def get_model_info(self) -> dict[str, str]:
        """The harness adds this to its record of the run."""
        return self._info

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer_name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # A chat template writes the first token itself.
            has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos_token in (None, True) and not has_prefix
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        def result(completion: Completion) -> tuple[float, bool]:
            return sum(completion.logprobs), completion.top_tokens == [[token] for token in completion.tokens]

        def keep(index: int, completion: Completion) -> None:
            if completion.finish_reason:
                self.cache_hook.add_partial("loglikelihood", requests[index][0], result(completion))

        continuations = [following for _, _, following in requests]
        if (longest := max(map(len, continuations), default=0)) > self.max_length:
            raise ValueError(f"a continuation has {longest} tokens; raise max_length={self.max_length} to that")
        prompts = [context[-(self.max_length + 1 - len(following)) :] for _, context, following in requests]
        return list(
            map(result, self.engine.score(prompts, continuations, 1, on_update=keep, progress=not disable_tqdm))
        )

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, prompts, continuations = [], [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                prompt, continuation = make_disjoint_window(window)
                owners.append(index)
                prompts.append(prompt)
                continuations.append(continuation)
        totals = [0.0] * len(requests)
        for index, scored in zip(
            owners, self.engine.score(prompts, continuations, progress=not disable_tqdm), strict=True
        ):
            totals[index] += sum(scored.logprobs)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        def keep(index: int, completion: Completion) -> None:
            if completion.finish_reason:
                self.cache_hook.add_partial("generate_until", requests[index].args, completion.text)

        made = _independent([self._request(*request.args) for request in requests])
        completions = self.engine._run(made, samples=1, on_update=keep, progress=not disable_tqdm)
        return [completion.text or "" for completion in completions]

    def _request(self, context: str, gen_kwargs: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(gen_kwargs))
        if options.pop("do_sample"):
            options.setdefault("temperature", 1.0)
        if options.get("num_beams") == 1:
            del options["num_beams"]
        # A model of the caller's own need not have the tokenizer's end token among its own.
        until = [text for text in handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token) if text]
        most = options.pop("max_gen_toks")
        if most >= self.max_length:
            raise ValueError(f"max_gen_toks={most} leaves no room for a prompt under max_length={self.max_length}")
        prompt, _ = maybe_truncate(self.tok_encode(context) or [self.prefix_token_id], most, self.max_length)
        if options.get("seed") is None:
            options["seed"] = random.getrandbits(64)  # The harness's --seed seeds `random`.
        [request] = make_requests([prompt], {"max_new_tokens": most, **options})
        return dataclasses.replace(request, stop=(*until, *(request.stop or ())))


def _independent(requests: Sequence[Request]) -> list[Request]:
    """A task's `repeats` come as equal requests, which under one `seed` would all get the same text."""
    repeats, made = collections.Counter[tuple](), []
    for request in requests:
        repeats[key := (request.prompt, request.seed)] += 1
        made.append(dataclasses.replace(request, seed=seeds.derive(seeds.as_seed(request.seed), repeats[key])))
    return made


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
