"""One of two processes with two CPU devices each: `python -m tests.sharding.one_of_two ADDRESS INDEX FOLDER`."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp

import jaxattn
from jaxattn.engine import sizing

PROMPTS = [[1, 2, 3], list(range(5, 25))]

if __name__ == "__main__":
    address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    sizing.array_bytes = lambda *_: 1  # as on GPUs, where so small a model decodes in bursts
    if index == 1:
        sizing.HOST_CACHE_BYTES = 2**14  # the processes have to agree on a pool, though their memory differs
    with jax.set_mesh(jax.make_mesh((4,), ("model",))):
        model = jaxattn.models.load(folder, jnp.float32, head_axis="model")
        options = {"max_new_tokens": 6, "page_size": 16, "cache_dtype": jnp.float32, "end_tokens": ()}
        # The last two are sampled with no seed, so the processes have to agree on one.
        completions = jaxattn.generate(model, PROMPTS * 2, temperature=[0, 0, 9, 9], **options)
    print(json.dumps([dataclasses.asdict(completion) for completion in completions]))
