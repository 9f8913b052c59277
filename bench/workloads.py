"""The model shapes and the whole jobs that an engine is timed on. End tokens are ignored."""

import random
from typing import Any, NamedTuple

import numpy as np

_SIZES = "vocab_size", "features", "mlp_features", "layers", "q_heads", "kv_heads", "head_dim"
MODELS = {  # The shapes of Llama 3.1 8B, Qwen3 0.6B and Qwen2.5 3B, and one for a dry run on a CPU.
    "8B": dict(zip(_SIZES, (128256, 4096, 14336, 32, 32, 8, 128), strict=True)),
    "0.6B": dict(zip(_SIZES, (151936, 1024, 3072, 28, 16, 8, 128), strict=True), use_qk_norm=True, tie_embeddings=True),
    "3B": dict(zip(_SIZES, (151936, 2048, 11008, 36, 16, 2, 128), strict=True), use_qkv_bias=True, tie_embeddings=True),
    "tiny": dict(zip(_SIZES, (1024, 64, 128, 1, 4, 2, 64), strict=True)),
}
CONTEXT, TEMPERATURE = 8192, 0.8


def config(name: str, **changes: Any) -> Any:
    from jaxattn import Rotary  # not at the top, since vLLM's environment need not have JAX
    from jaxattn.models import Config

    sizes = MODELS[name] | {"max_length": CONTEXT} | changes
    return Config(rotary=Rotary(head_dim=sizes["head_dim"], base=5e5), **sizes)


class Job(NamedTuple):
    prompts: list[list[int]]
    new_tokens: list[int]
    samples: int = 1
    options: tuple[tuple[str, Any], ...] = ()


WARM_UP = Job([[600 + i] * 300 for i in range(64)], [8] * 64)  # It shares no token with a job.


def jobs() -> dict[str, Job]:
    rng, uniform = np.random.default_rng(7), random.Random(0)

    def text(length: int) -> list[int]:
        return rng.integers(500, size=length).tolist()

    def skewed(median: int, sigma: float) -> list[int]:
        return rng.lognormal(np.log(median), sigma, 1000).clip(4, 1000).astype(int).tolist()

    def even() -> list[int]:
        return [uniform.randint(100, 1024) for _ in range(256)]

    system = text(1500)
    return {
        "chat": Job([text(n) for n in skewed(120, 1.1)], skewed(150, 0.9)),
        "long prompts": Job([text(1900) for _ in range(256)], [32] * 256),
        "shared prompt": Job([system + text(50) for _ in range(256)], [32] * 256),
        "one": Job([text(1500)], [400]),
        "uniform": Job([text(n) for n in even()], even()),
        "rollouts": Job([text(400) for _ in range(16)], rng.integers(500, 2500, 16).tolist(), samples=8),
    }


def jobs_of(model: str) -> dict[str, Job]:
    """The 3B shape and its jobs check that what was tuned on the others holds up. Tune nothing on them."""
    if model != "3B":
        return jobs()
    chat, very_long = jobs()["chat"], np.random.default_rng(8).integers(500, size=(32, 16_000)).tolist()
    options = ("top_k", 50), ("top_p", 0.9), ("repetition_penalty", 1.1)
    return {"chat": chat, "16k prompts": Job(very_long, [32] * 32), "chat with options": chat._replace(options=options)}


def context_of(model: str) -> int:
    return 2 * CONTEXT if model == "3B" else CONTEXT
