"""Times vLLM on the jobs of bench/jobs.py, with random weights and its default settings. It needs `pip install vllm`.

python -m bench.vllm_jobs MODEL [--cache-dtype fp8]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from bench import RESULTS, workloads

CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "features": "hidden_size",
    "mlp_features": "intermediate_size",
    "layers": "num_hidden_layers",
    "q_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}


def hf_config(model: str) -> dict[str, object]:
    sizes = workloads.MODELS[model]
    family = "Qwen3" if sizes.get("use_qk_norm") else "Qwen2" if sizes.get("use_qkv_bias") else "Llama"
    return {theirs: sizes[ours] for ours, theirs in CONFIG_NAMES.items()} | {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "tie_word_embeddings": sizes.get("tie_embeddings", False),
        "max_position_embeddings": workloads.context_of(model),
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(workloads.MODELS))
    parser.add_argument("--cache-dtype", choices=["bfloat16", "fp8"], default="bfloat16")
    args = parser.parse_args()
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    import torch
    import vllm

    def run(job: workloads.Job) -> float:
        shared = {"n": job.samples, "temperature": workloads.TEMPERATURE, "ignore_eos": True, "detokenize": False}
        options = [vllm.SamplingParams(max_tokens=n, **shared, **dict(job.options)) for n in job.new_tokens]
        start = time.perf_counter()
        done = llm.generate([{"prompt_token_ids": prompt} for prompt in job.prompts], options, use_tqdm=False)
        seconds = time.perf_counter() - start
        if [len(request.outputs[-1].token_ids) for request in done] != job.new_tokens:
            raise RuntimeError("some completion has the wrong length")
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(hf_config(args.model)), encoding="utf-8")
        start, cache_dtype = time.perf_counter(), "fp8" if args.cache_dtype == "fp8" else "auto"
        llm = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, kv_cache_dtype=cache_dtype)
        results = {"start_up_seconds": time.perf_counter() - start, "jobs": {}}
        record = {"card": torch.cuda.get_device_name(), "vllm": vllm.__version__, "results": results}
        for name, job in workloads.jobs_of(args.model).items():
            llm.reset_prefix_cache()
            run(workloads.WARM_UP)
            results["jobs"][name] = {"seconds": run(job)}
            print(name, results["jobs"][name], flush=True)
            path = RESULTS / f"vllm_{args.model}_{args.cache_dtype}.json"
            path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
