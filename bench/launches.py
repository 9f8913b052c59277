"""Lists what an engine's step launches on an H100, with the megabytes of each result. It needs no GPU:

    .ci/with-ptxas python -m bench.launches MODEL [--rows 512] [--prefill-tokens 0]

The model has two layers, so the second shows what each further one costs. A branch's own launches are left out, and a
result that is written in place, such as a cache, counts in full.
"""

import argparse
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from bench import workloads
from jaxattn.engine import program, sizing
from jaxattn.engine.ladder import BULK_TOKENS, Ladder
from jaxattn.engine.sample import Sampling
from jaxattn.models import Decoder
from jaxattn.step.decode import mask_words
from tests.machine_code import absent

_INSTRUCTION = re.compile(r"%(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) (?P<operation>[\w-]+)\((?P<rest>.*)")
_FREE = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"


class Launch(NamedTuple):
    name: str
    megabytes: float
    scope: str


def launches(compiled: jax.stages.Compiled) -> Iterator[Launch]:
    for found in _INSTRUCTION.finditer(compiled.as_text().partition("\nENTRY")[2]):
        arrays = re.findall(r"[a-z]+(\d+)\w*\[([\d,]*)\]", found["type"].replace("pred", "u8"))
        size = sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
        if size and found["operation"] not in _FREE:
            scope = re.search(r'op_name="([^"]*)"', found["rest"])
            yield Launch(found["name"], size / 1e6, re.sub(r"\w+\(|\)", "", scope[1]) if scope else "")


def compile_step(name: str, rows: int, prefill_tokens: int) -> dict[str, jax.stages.Compiled]:
    model = nnx.eval_shape(lambda: Decoder(workloads.config(name, layers=2), rngs=nnx.Rngs(0)))
    sizes = {"max_length": workloads.CONTEXT, "pages": 8192, "cache_dtype": jnp.dtype(jnp.int8)}
    capacity = sizing.capacity_for(model, Ladder((rows,), BULK_TOKENS), **sizes)
    flat, jitted = program.Flat.of(Sampling(model, None, None, False)), program.jitted(False)
    state = program.create_state.eval_shape(flat, capacity)
    report = program.blank_report.eval_shape(flat, state.rows, state.pools, steps=1)
    mask = jax.ShapeDtypeStruct((rows, mask_words(model.vocab_size)), jnp.int32)
    with absent("H100") as sharding:

        def placed(*trees: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), trees)

        begin = jitted.begin.lower(*placed(flat, state), prefill_tokens=prefill_tokens)
        end = jitted.end.lower(*placed(flat, state.replace(caches=[]), begin.out_info[1][0], None, mask, report))
        return {"first half": begin.compile(), "second half": end.compile()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(workloads.MODELS))
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--prefill-tokens", type=int, default=0)
    args = parser.parse_args()
    for half, compiled in compile_step(args.model, args.rows, args.prefill_tokens).items():
        found = list(launches(compiled))
        print(f"The {half} has {len(found)} launches:")
        for launch in found:
            print(f"{launch.megabytes:9.2f}  {launch.name:40.40} {launch.scope[-65:]}")


if __name__ == "__main__":
    main()
