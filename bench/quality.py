"""How far each cache type moves a float32 model's predictions from those with a float32 cache, on real text.

python -m bench.quality [--model NAME_OR_FOLDER] [--tokens 1024]
"""

import argparse
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

from bench.timing import write_results
from jaxattn import models
from jaxattn.batch import Batch
from jaxattn.cache import KVCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 64


def real_tokens(name_or_folder: str, count: int) -> np.ndarray:
    """The start of the chapter on the execution model in Python's reference, which every Python ships."""
    tokens = models.load_tokenizer(name_or_folder).encode(topics["execmodel"]).ids
    if not 0 < count <= len(tokens):
        raise ValueError(f"the text has {len(tokens)} tokens, so {count} cannot be taken")
    return np.array(tokens[:count], np.int32)


@jax.jit(static_argnames=("dtype", "is_conditioned"))
def logprobs(model: models.Decoder, tokens: jax.Array, dtype: type, is_conditioned: bool = True) -> jax.Array:
    """Teacher-forced log-probabilities. Every key and value, a token's own included, is read back from the cache."""
    pages, config = -(-len(tokens) // PAGE_SIZE), model.config
    caches = model.init_caches(pages=pages, page_size=PAGE_SIZE, dtype=dtype)
    if not is_conditioned:
        sizes = {"pages": pages, "page_size": PAGE_SIZE, "kv_heads": config.kv_heads, "head_dim": config.head_dim}
        caches = [KVCache.create(**sizes, dtype=dtype) for _ in caches]
    batch = Batch(jnp.arange(pages)[None], jnp.array([len(tokens)]))
    with jax.default_matmul_precision("highest"):
        hidden, _ = model.extend(tokens[None], caches, [batch] * len(caches), implementation="xla")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    tokens = real_tokens(arguments.model, arguments.tokens)
    model = models.load(arguments.model, dtype=jnp.float32)
    exact = logprobs(model, tokens, jnp.float32)
    results = {}
    for name, dtype, is_conditioned in [
        ("float16", jnp.float16, False),
        ("bfloat16", jnp.bfloat16, False),
        ("int8", jnp.int8, True),
        ("int8, not conditioned", jnp.int8, False),
        ("float8_e4m3fn", jnp.float8_e4m3fn, True),
        ("float8_e4m3fn, not conditioned", jnp.float8_e4m3fn, False),
    ]:
        results[name] = divergence(exact, logprobs(model, tokens, dtype, is_conditioned))
        print("{:32} KL {:.1e} ± {:.0e}   top-1 {:.1%}".format(name, *results[name].values()), flush=True)
    write_results("quality", {"model": arguments.model, "tokens": len(tokens), "caches": results})


if __name__ == "__main__":
    main()
