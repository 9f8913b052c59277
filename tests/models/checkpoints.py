"""Tiny checkpoints in transformers' format, and a float64 forward pass that reads their tensors directly."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100,
}
LLAMA = SIZES | {"model_type": "llama"}


def random_tensors(config, biased=(), normed=False):
    """Weights that are exact in bfloat16. `biased` lists the projections that have a bias."""
    rng = np.random.default_rng(0)
    features, mlp = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or features // config["num_attention_heads"]
    q, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    matrices = {"q": (q, features), "k": (kv, features), "v": (kv, features), "o": (features, q)}
    matrices |= {"gate": (mlp, features), "up": (mlp, features), "down": (features, mlp)}
    gains = {"input_layernorm": features, "post_attention_layernorm": features}
    gains |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim} if normed else {}

    tensors = {"model.norm.weight": rng.uniform(0.5, 1.5, features)}
    for name in ["model.embed_tokens"] + ([] if config.get("tie_word_embeddings") else ["lm_head"]):
        tensors[f"{name}.weight"] = rng.normal(0, features**-0.5, (config["vocab_size"], features))
    for layer in range(config["num_hidden_layers"]):
        for name, size in gains.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, size)
        for name, shape in matrices.items():
            prefix = f"model.layers.{layer}.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"
            tensors[f"{prefix}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
            if name in biased:
                tensors[f"{prefix}.bias"] = rng.normal(0, 0.5, shape[0])
    return {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    # Dealt out in turn, the parts of a fused parameter land in different files.
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def reference_logits(config, tensors, tokens, windows, slowdown=1):
    """Logits for one sequence. Every rotary frequency is divided by `slowdown`."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    q_heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    positions = np.arange(len(tokens))

    def norm(x, name):
        if f"{name}.weight" not in tensors:
            return x
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}_proj.weight"].T + tensors.get(f"{name}_proj.bias", 0)

    def rotate(x):
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * config["rope_theta"] ** (-np.arange(half) / half) / slowdown
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = tensors["model.embed_tokens.weight"][tokens]
    for layer, window in enumerate(windows):
        at = f"model.layers.{layer}."
        h = norm(x, at + "input_layernorm")
        q = rotate(norm(linear(h, at + "self_attn.q").reshape(len(x), q_heads, -1), at + "self_attn.q_norm"))
        k = rotate(norm(linear(h, at + "self_attn.k").reshape(len(x), kv_heads, -1), at + "self_attn.k_norm"))
        v = linear(h, at + "self_attn.v").reshape(len(x), kv_heads, -1)
        k, v = (np.repeat(part, q_heads // kv_heads, axis=1) for part in (k, v))
        distance = positions[:, None] - positions
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]))
        weights *= (distance >= 0) & (distance < (window or len(x)))
        attended = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(attended.reshape(len(x), -1), at + "self_attn.o")
        h = norm(x, at + "post_attention_layernorm")
        gate = linear(h, at + "mlp.gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, at + "mlp.up"), at + "mlp.down")
    return norm(x, "model.norm") @ tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).T
