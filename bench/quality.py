"""What each cache type costs a trained model: how far its predictions move, and whether it still finds a planted fact.

python -m bench.quality [--model NAME_OR_FOLDER] [--weights float32 bfloat16] [--context 8192] [--one-prefill]

It adds the model's figures to bench/results/quality.json.
"""

import argparse
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench import RESULTS
from bench.timing import read_results, write_results
from jaxattn import append_kv, models, read_kv
from jaxattn.batch import Batch
from jaxattn.cache import KVCache
from jaxattn.cache.dtypes import CacheDTypeLike

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 64
CACHES = ("float32", "float16", "bfloat16", "int8", "float8_e4m3fn", "int8,int4", "int4")
PLACES = (
    *("lighthouse", "bakery", "observatory", "harbour", "library", "vineyard", "museum", "airport"),
    *("hospital", "castle", "theatre", "garage", "stadium", "school", "prison", "farm"),
)


def real_tokens(name_or_folder: str, count: int) -> np.ndarray:
    """The start of the chapter on the execution model in Python's reference, which every Python ships."""
    tokens = models.load_tokenizer(name_or_folder).encode(topics["execmodel"]).ids
    if not 0 < count <= len(tokens):
        raise ValueError(f"the text has {len(tokens)} tokens, so {count} cannot be taken")
    return np.array(tokens[:count], np.int32)


def extend(model: models.Decoder, tokens: np.ndarray, caches: list, batch: Batch) -> tuple[jax.Array, list]:
    with jax.default_matmul_precision("highest"):
        return model.extend(tokens, caches, [batch] * len(caches), implementation="xla")


def one_row(length: int) -> Batch:
    return Batch(jnp.arange(-(-length // PAGE_SIZE))[None], jnp.array([length]))


def logprobs(
    model: models.Decoder, tokens: np.ndarray, dtype: CacheDTypeLike, is_conditioned: bool = True
) -> jax.Array:
    """Teacher-forced log-probabilities. Every key and value, a token's own included, is read back from the cache."""
    sizes = {"pages": -(-len(tokens) // PAGE_SIZE), "page_size": PAGE_SIZE, "dtype": dtype}
    caches = model.init_caches(**sizes)
    if not is_conditioned:
        caches = [KVCache.create(**sizes, kv_heads=x.kv_heads, head_dim=x.head_dim) for x in caches]
    hidden, _ = extend(model, tokens[None], caches, one_row(len(tokens)))
    with jax.default_matmul_precision("highest"):
        return jax.nn.log_softmax(model.logits(hidden[0]))


def divergence(exact: jax.Array, rounded: jax.Array) -> dict[str, float]:
    """The mean KL divergence in nats, its standard error over tokens, and how often the likeliest token is the same."""
    p, q = (np.asarray(each, np.float64) for each in (exact, rounded))
    # Each term of p·(r − 1 − ln r), with r = q / p, is positive, so float32's error in the normalisers cancels.
    kl = (np.exp(p) * (np.expm1(q - p) - (q - p))).sum(axis=-1)
    return {
        "kl": float(kl.mean()),
        "kl_standard_error": float(kl.std() / len(kl) ** 0.5),
        "top_1_agreement": float((p.argmax(axis=-1) == q.argmax(axis=-1)).mean()),
    }


class Haystack(NamedTuple):
    """Python's reference with a passcode for each of `PLACES` at even depths, and a question about each."""

    text: np.ndarray  # whole pages of tokens
    questions: np.ndarray  # [places, tokens], each with its answer, and then padding
    is_answer: np.ndarray

    @classmethod
    def of(cls, name_or_folder: str, context: int) -> "Haystack":
        tokenizer = models.load_tokenizer(name_or_folder)

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False).ids

        codes = np.random.default_rng(0).integers(10_000, 100_000, len(PLACES))
        facts = [(f"\n\nThe passcode of the {x} is", f" {code}") for x, code in zip(PLACES, codes, strict=True)]
        filler = encode("".join(topics[name] for name in ("execmodel", "types", "compound")))
        length, text = (context // PAGE_SIZE - 1) * PAGE_SIZE, []
        for i, (question, answer) in enumerate(facts):
            text += filler[len(text) : (2 * i + 1) * length // (2 * len(facts))] + encode(f"{question}{answer}.\n\n")
        text += filler[len(text) : length]
        if len(text) != length:
            raise ValueError(
                f"{context=} must hold the facts, and be no more than the {len(filler)} tokens of the text"
            )
        asked = [(encode(question), encode(answer)) for question, answer in facts]
        questions, is_answer = np.zeros((2, len(facts), max(len(q + a) for q, a in asked)), np.int32)
        for row, (question, answer) in enumerate(asked):
            end = len(question + answer)
            questions[row, :end], is_answer[row, len(question) : end] = question + answer, 1
        return cls(np.array(text, np.int32), questions, is_answer.astype(bool))

    def prefill(
        self, model: models.Decoder, dtype: CacheDTypeLike, exact: list[KVCache] | None = None
    ) -> list[KVCache]:
        """Caches that hold the text. Given `exact` ones, it rounds their keys and values, and runs no model."""
        caches = model.init_caches(pages=len(self.text) // PAGE_SIZE + len(PLACES), page_size=PAGE_SIZE, dtype=dtype)
        row = one_row(len(self.text))
        if exact is None:
            return extend(model, self.text[None], caches, row)[1]
        pairs = zip(caches, exact, strict=True)
        return [append_kv(x, *read_kv(source, row.page_table), row.page_table, row.lengths) for x, source in pairs]

    def retrieval(self, model: models.Decoder, caches: list[KVCache]) -> dict[str, float]:
        """The share of passcodes that greedy decoding would give exactly, and their mean log-probability."""
        (rows, width), pages = self.questions.shape, len(self.text) // PAGE_SIZE
        table = np.c_[np.tile(np.arange(pages), (rows, 1)), pages + np.arange(rows)]
        hidden, _ = extend(model, self.questions, caches, Batch(table, np.full(rows, len(self.text) + width)))
        predicted = np.asarray(jax.nn.log_softmax(model.logits(hidden[:, :-1])))
        answers, is_answer = self.questions[:, 1:], self.is_answer[:, 1:]
        of_answers = np.take_along_axis(predicted, answers[..., None], -1)[..., 0]
        return {
            "retrieved": float(np.all(predicted.argmax(axis=-1) == answers, axis=1, where=is_answer).mean()),
            "answer_logprob": float(of_answers.sum(where=is_answer) / rows),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--weights", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=1024, help="for the divergence from float32 weights and cache")
    parser.add_argument("--context", type=int, default=8192, help="for the planted facts; 0 leaves them out")
    parser.add_argument(
        "--one-prefill", action="store_true", help="round one float32 pass over that context, for a CPU"
    )
    arguments = parser.parse_args()
    tokens = real_tokens(arguments.model, arguments.tokens)
    haystack = Haystack.of(arguments.model, arguments.context) if arguments.context else None
    exact = logprobs(models.load(arguments.model, dtype=jnp.float32), tokens, jnp.float32)
    for weights in arguments.weights:
        model, caches = models.load(arguments.model, dtype=jnp.dtype(weights)), {}
        prefilled = haystack.prefill(model, jnp.float32) if haystack and arguments.one_prefill else None
        for dtype in CACHES:
            caches[dtype] = divergence(exact, logprobs(model, tokens, dtype))
            if haystack:
                caches[dtype] |= haystack.retrieval(model, haystack.prefill(model, dtype, prefilled))
            print(weights, dtype, caches[dtype], f"{time.process_time():.0f} CPU seconds", flush=True)
        for dtype in ("int8", "float8_e4m3fn") if weights == "float32" else ():
            caches[f"{dtype}, not conditioned"] = divergence(exact, logprobs(model, tokens, dtype, False))
        results = read_results("quality")["results"] if (RESULTS / "quality.json").exists() else {}
        method = {name: getattr(arguments, name) for name in ("tokens", "context", "one_prefill")}
        results.setdefault(arguments.model, {})[weights] = method | {"caches": caches}
        write_results("quality", results)


if __name__ == "__main__":
    main()
