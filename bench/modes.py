"""Times what constraints, batch invariance and scoring add to a job, on a model with random weights.

    python -m bench.modes MODEL [MODE ...]

Each mode prints its time over the plain job's, beside its target. The models and jobs are those of bench/workloads.py.
"""

import argparse
import gc
import itertools
import string
import time

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench import workloads
from bench.jobs import random_model, run, start_afresh
from bench.timing import write_results
from jaxattn import Engine

TARGETS = {"constraints": 1.15, "score": 1.25, "invariant": 1.3}
CONSTRAINED_ROWS, CONSTRAINED_TOKENS = 64, 256
PERSON = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
SCHEMA = {  # It is never complete within the limit, so that both jobs generate as many tokens.
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
    "minItems": 100,
}


def made_up_tokenizer(vocab_size: int) -> Tokenizer:
    """Bytes, and then all short words, so that no download is needed."""
    words = ("".join(x) for n in itertools.count(2) for x in itertools.product(string.ascii_lowercase, repeat=n))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer


def seconds(engine: Engine, job) -> float:
    """On an engine that is warm, and has cached nothing of the job."""
    start_afresh(engine)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def constraints(engine: Engine, jobs) -> tuple[float, float]:
    def generate(**options):
        prompts, most = jobs["uniform"].prompts[:CONSTRAINED_ROWS], CONSTRAINED_TOKENS
        completions = engine.generate(prompts, max_new_tokens=most, temperature=workloads.TEMPERATURE, **options)
        if {completion.finish_reason for completion in completions} != {"length"}:
            raise RuntimeError("some completion ended early")

    engine.generate([[1]], max_new_tokens=1, json_schema=SCHEMA)  # llguidance reads the tokenizer once.
    return seconds(engine, generate), seconds(engine, lambda: generate(json_schema=SCHEMA))


def score(engine: Engine, jobs) -> tuple[float, float]:
    """Every token of the prompts but the first is scored."""
    texts = jobs["long prompts"].prompts
    engine.score([[1]], [[2]])
    prefill = seconds(engine, lambda: engine.generate(texts, max_new_tokens=1))
    return prefill, seconds(engine, lambda: engine.score([x[:1] for x in texts], [x[1:] for x in texts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(workloads.MODELS))
    parser.add_argument("modes", nargs="*", choices=list(TARGETS), help="default: all")
    args = parser.parse_args()
    model, jobs, results = random_model(args.model), workloads.jobs(), {}
    if args.model == "tiny":
        jobs = {name: workloads.Job(job.prompts[:2], job.new_tokens[:2]) for name, job in jobs.items()}
    tokenizer = made_up_tokenizer(model.vocab_size)
    engine = Engine(model, tokenizer=tokenizer)

    def invariant(engine: Engine, jobs) -> tuple[float, float]:
        plain = seconds(engine, lambda: run(engine, jobs["uniform"]))
        engine.release()
        gc.collect()
        other = Engine(model, tokenizer=tokenizer, batch_invariant=True)
        return plain, seconds(other, lambda: run(other, jobs["uniform"]))

    for measure in constraints, score, invariant:
        if (name := measure.__name__) in (args.modes or TARGETS):
            plain, with_mode = measure(engine, jobs)
            results[name] = {"plain_seconds": plain, "seconds": with_mode, "ratio": with_mode / plain}
            print(name, results[name], f"target: at most {TARGETS[name]}", flush=True)
            if args.model != "tiny":
                write_results(f"modes_{args.model}", results, ("llguidance",))


if __name__ == "__main__":
    main()
