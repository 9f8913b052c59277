"""Times the whole decode step and speculation, on a model shaped like Llama 3.1 8B with random weights.

    python -m bench.step [PART ...]

The parts are named in `main`. Without a GPU it runs a tiny model and writes nothing. Steps sample with penalties and
top-p from an int8 cache; the dense baseline only takes the best token.
"""

import argparse
import dataclasses
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.jobs import random_model
from bench.timing import bare_read_bytes_per_us, threaded, time_us, write_results
from jaxattn import KVCache, append_kv
from jaxattn.models import Decoder
from jaxattn.step import Capacity, Drafter, Request, State, compiler_options, run_steps, step

SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
}
STEPS = 8  # in a call
REPEATS, SAMPLES = 2, 3  # as for `time_us`, which warms up with REPEATS calls and makes REPEATS + 2 for a sample
EARLY = STEPS * (REPEATS + SAMPLES * (REPEATS + 2) // 2)  # Rows start this much shorter, so that their mean is right.
ROOM = 192  # for the tokens that those steps add
DRAFTS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Echo(Drafter):
    """Drafts that cost nothing, so that only their verification is timed."""

    length = DRAFTS

    def propose(self, memory, rows, pools, counts):
        return rows.tokens[:, :DRAFTS], memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlyLogits:
    """A model with no layers, so that only sampling and bookkeeping are timed, and one copy of the logits."""

    table: jax.Array

    @property
    def vocab_size(self):
        return self.table.shape[-1]

    def init_caches(self, **sizes):
        return [KVCache.create(**sizes, kv_heads=1, head_dim=8)]

    def extend(self, tokens, caches, batches):
        return tokens[..., None].astype(jnp.float32), caches

    def logits(self, hidden):
        # They depend on the tokens and are written out, as a real model's are.
        return lax.optimization_barrier(self.table + 1e-6 * hidden)


def jit(steps):
    return jax.jit(steps, donate_argnums=1, compiler_options=compiler_options())


def time_steps_us(program, model, carry):
    """The median time of a step, and the last call's output. `program` takes `STEPS` steps and consumes `carry`."""
    call = threaded(lambda last: program(model, last[0]), (carry, None))
    return time_us(call, repeats=REPEATS, samples=SAMPLES) / STEPS, call()[1]


def bytes_read(model, tokens, bytes_per_head):
    """The weights, less the embedding, of which a step reads a few rows; and the keys and values of `tokens`."""
    weights = sum(x.nbytes for x in jax.tree.leaves(model)) - model.embed.embedding[...].nbytes
    return weights + 2 * model.config.layers * model.config.kv_heads * tokens * bytes_per_head


@jax.jit(static_argnums=1)
def noise(seed, shape):
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


@jax.jit
def as_if_prefilled(rows, pool, shuffle):
    """Rows that have generated one token, with pages from all over the pool."""
    table = pool.allocate(rows.cached, rows.length).page_table
    rows = rows._replace(cached=rows.length - 1, prompt_length=rows.length - 1)
    return rows, pool.replace(page_table=jnp.where(table < 0, -1, shuffle[table]))


def paged_steps(model, batch, context, drafter=None, in_loop=False, **options):
    """Like every part, this compiles, and returns the function that measures."""
    capacity = Capacity(batch=batch, max_length=context - EARLY + ROOM)

    def steps(model, state):
        if in_loop:
            return run_steps(model, state, steps=STEPS, prefill=False)

        def one(state, _):
            # Rejected drafts would shorten the next ones.
            rows = state.rows._replace(draft_length=jnp.full(batch, DRAFTS))
            return step(model, state.replace(rows=rows), drafter, prefill=False)

        return lax.scan(one, state, length=STEPS)

    create = State.create.lower(model, capacity, drafter)
    with ThreadPoolExecutor() as thread:
        creating = thread.submit(create.compile)
        program = jit(steps).lower(model, create.out_info).compile()

    def measure():
        rng = np.random.default_rng(0)
        prompts = enumerate(rng.integers(model.vocab_size, size=(batch, context - EARLY)))
        requests = {i: Request(prompt, max_new_tokens=ROOM, seed=i, **SAMPLING, **options) for i, prompt in prompts}
        state = creating.result()(model, drafter).admit(requests)
        rows, pool = as_if_prefilled(state.rows, state.pools[0], rng.permutation(state.pools[0].pages))
        state = state.replace(rows=rows, pools=(pool,))
        result = {}
        if isinstance(model, Decoder):
            kv = noise(0, (batch, context - EARLY, model.config.kv_heads, model.config.head_dim))
            fill = jax.jit(append_kv, donate_argnums=0)
            state = state.replace(caches=[fill(c, kv, kv, pool.page_table, rows.length) for c in state.caches])
            result["bytes"] = bytes_read(model, batch * context, model.config.head_dim + 4)
        result["time_us"], emitted = time_steps_us(program, model, state)
        result["temporary_bytes"] = program.memory_analysis().temp_size_in_bytes
        if (emitted.tokens[..., 0] < 0).any() or (emitted.drafted != (DRAFTS if drafter else 0)).any():
            raise RuntimeError(f"some row did not do the work that was to be timed: {emitted}")
        return result

    return measure


def dense_steps(model, batch, context):
    """The same model on a dense bfloat16 cache, with cuDNN's attention."""
    shape = (batch, context + 64, model.config.kv_heads, model.config.head_dim)
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"

    @jax.jit
    def layer(block, x, cache, lengths):
        q, *new = block.attention.project(block.attention_norm(x), lengths[:, None] - 1)
        k, v = (
            old.at[jnp.arange(batch), lengths - 1].set(y[:, 0].astype(old.dtype))
            for old, y in zip(cache, new, strict=True)
        )
        attended = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation=implementation)
        return block._after_attention(x, block.attention.out(attended)), (k, v)

    def steps(model, carry):
        def one(carry, _):
            tokens, lengths, caches = carry
            x, extended = model.embed(tokens), []
            for block, cache in zip(model.blocks, caches, strict=True):
                x, cache = layer(block, x, cache, lengths)
                extended.append(cache)
            tokens = model.logits(model.norm(x)).argmax(axis=-1)
            return (tokens, lengths + 1, extended), tokens

        return lax.scan(one, carry, length=STEPS)

    def start(make):
        caches = [(make(2 * i), make(2 * i + 1)) for i in range(model.config.layers)]
        return np.arange(batch, dtype=np.int32)[:, None], np.full(batch, context - EARLY, np.int32), caches

    abstract = start(lambda _: jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    program = jit(steps).lower(model, abstract).compile()

    def measure():
        step_us, _ = time_steps_us(program, model, start(lambda seed: noise(seed, shape)))
        return {"bytes": bytes_read(model, batch * context, 2 * model.config.head_dim), "time_us": step_us}

    return measure


def compare(results, read_rate):
    """Adds each part's share of the bare-read rate, and the ratios between parts that ran."""
    for result in results.values():
        if "bytes" in result:
            result["share_of_bare_read"] = result["bytes"] / result["time_us"] / read_rate
    ratios = {"speedup_over_dense": ("dense", "step"), "cost_of_four_drafts": ("drafts", "plain")}
    times = {name: result["time_us"] for name, result in results.items() if "time_us" in result}
    return results | {name: times[a] / times[b] for name, (a, b) in ratios.items() if {a, b} <= times.keys()}


def main():
    on_gpu = jax.default_backend() == "gpu"
    shape, batch, context = ("8B", 64, 4096) if on_gpu else ("tiny", 8, 256)
    parts = {
        "step": lambda: paged_steps(model, batch, context),
        "sampling": lambda: paged_steps(logits, batch, context),
        "sampling_top_k": lambda: paged_steps(logits, batch, context, top_k=50),
        "plain": lambda: paged_steps(model, batch // 8, context),
        "drafts": lambda: paged_steps(model, batch // 8, context, Echo()),
        "batch_1": lambda: paged_steps(model, 1, context),
        "batch_1_run_steps": lambda: paged_steps(model, 1, context, in_loop=True),
        "dense": lambda: dense_steps(model, batch, context),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="default: all")
    chosen, start = parser.parse_args().parts or parts, time.perf_counter()

    model = random_model(shape)
    logits = OnlyLogits(3 * noise(0, (batch, 1, model.vocab_size)).astype(jnp.float32))
    with ThreadPoolExecutor(len(chosen)) as threads:
        compiled = {name: threads.submit(parts[name]) for name in chosen}
    print(f"compiled after {time.perf_counter() - start:.0f} s", flush=True)

    results, read_rate = {}, bare_read_bytes_per_us(2**32 if on_gpu else 2**24)
    for name in chosen:
        try:
            results[name] = compiled[name].result()()
        except Exception as error:  # The other parts are still worth having.
            traceback.print_exc()
            results[name] = {"error": repr(error)[:500]}
        record = {
            "batch": batch,
            "context": context,
            "bare_read_bytes_per_us": read_rate,
            **compare(results, read_rate),
        }
        print(f"{time.perf_counter() - start:4.0f} s  {name}: {results[name]}", flush=True)
        if on_gpu:
            write_results("step", record)
    print({name: value for name, value in record.items() if name not in results})
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
