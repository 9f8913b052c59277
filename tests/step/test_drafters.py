import collections
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import Batch, generate, models
from jaxattn.nn import DecoderAttention
from jaxattn.rotary import DynamicNTK, Rotary
from jaxattn.step import Capacity, DraftHead, DraftModel, PromptLookup, Relaxed, Request, State, step
from tests.step.chi_squared import p_value
from tests.step.fixtures import expect_preemption
from tests.step.toys import (
    NEARLY_TOY,
    TOY,
    VOCAB,
    Toy,
    ToyHead,
    admitted,
    assert_greedy,
    log_softmax,
    mixed_requests,
    random_prompts,
    run,
)

TIGHT = {"pages": 24}
DRAFTERS = {"model": NEARLY_TOY, "lookup": PromptLookup(length=3), "head": DraftHead(ToyHead(NEARLY_TOY.table))}
each_drafter = pytest.mark.parametrize("draft", DRAFTERS.values(), ids=DRAFTERS)


def acceptance(completions):
    return sum(c.accepted for c in completions) / sum(c.drafted for c in completions)


def texts(completions):
    return [(completion.tokens, completion.finish_reason) for completion in completions]


@each_drafter
def test_drafts_do_not_change_greedy_output_with_every_option_and_preemption(draft):
    requests = mixed_requests(0, 60)
    with expect_preemption():
        completions = run(TOY, requests, draft=draft, **TIGHT)
    assert_greedy(TOY, requests, completions)
    assert 0 < acceptance(completions) < 1


@each_drafter
def test_drafts_do_not_change_seeded_samples(draft):
    requests = mixed_requests(1, 20, sampled=True)
    completions = run(TOY, requests, draft=draft, samples=2, **TIGHT)
    assert texts(completions) == texts(run(TOY, requests, samples=2, **TIGHT))
    assert acceptance(completions) > 0


@pytest.mark.parametrize("draft", [TOY, DraftHead(ToyHead(TOY.table))], ids=["model", "head"])
def test_a_drafter_that_knows_the_model_has_every_draft_accepted(draft):
    """The head knows it only if it gets the right hidden states and its own cache is right."""
    options = {
        "max_new_tokens": 40,
        "temperature": 1.0,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.1,
    }
    requests = [Request(prompt, seed=0, **options) for prompt in random_prompts(0, [8, 40, 23, 50, 11, 30])]
    completions = run(TOY, requests, draft=draft, samples=2, **TIGHT)
    assert acceptance(completions) == 1
    assert sum(completion.accepted for completion in completions) > 12 * 25


@pytest.mark.slow
@pytest.mark.parametrize(("relaxed", "is_exact"), [(None, True), (Relaxed(), False)], ids=["exact", "relaxed"])
def test_only_exact_verification_keeps_the_models_distribution(relaxed, is_exact):
    allowed, prompt, draws = 3, [1, 2], 1500
    toy = Toy(np.where(np.arange(VOCAB) < allowed, TOY.table, np.float32("-inf")))
    request = Request(prompt, max_new_tokens=4, temperature=4.0, seed=0)
    # Drafts that come from the prompt owe nothing to the model's distribution.
    completions = run(toy, [request], draft=DRAFTERS["lookup"], relaxed=relaxed, samples=draws, **TIGHT)
    observed = collections.Counter(tuple(completion.tokens[:3]) for completion in completions)

    def probability(text):
        logits = [TOY.reference_logits([*prompt, *text[:i]])[:allowed] / 4 for i in range(3)]
        return np.exp(sum(log_softmax(x)[token] for x, token in zip(logits, text, strict=True)))

    every = list(itertools.product(range(allowed), repeat=3))
    p = p_value([observed[text] for text in every], [draws * probability(text) for text in every])
    assert acceptance(completions) > 0.1
    assert p > 0.01 if is_exact else p < 1e-9


@pytest.mark.slow
def test_chunks_drafts_and_preemption_do_not_change_a_rotation_that_depends_on_the_length():
    rotary = Rotary(head_dim=8, base=10, variant=DynamicNTK(factor=8, trained_length=4))
    sizes = {"vocab_size": 3, "features": 8, "mlp_features": 8, "layers": 1, "q_heads": 1, "kv_heads": 1, "head_dim": 8}
    model = models.Decoder(models.Config(rotary=rotary, **sizes), dtype=jnp.float32, rngs=nnx.Rngs(0))
    prompt, drafter = [0, 1, 2, 2, 1, 0, 0, 2, 1], PromptLookup(length=2)
    capacity = Capacity(batch=1, max_length=32, page_size=32, cache_dtype=jnp.float32, prefill_tokens=1)
    state = State.create(model, capacity, drafter).admit(
        {0: Request(prompt, max_new_tokens=12, temperature=1.0, seed=0)}
    )
    text, logprobs, accepted = prompt[:], [], 0
    for turn in range(20):
        state, emitted = jax.device_get(jax.jit(step)(model, state, drafter))
        text += emitted.tokens[emitted.tokens >= 0].tolist()
        logprobs += emitted.logprobs[emitted.tokens >= 0].tolist()
        accepted += emitted.accepted[0]
        state = jax.jit(State.preempt)(state, np.array([turn == 5]))
    assert len(logprobs) == 12
    assert accepted > 0

    @jax.jit
    def extend(caches, tokens, length, count):
        hidden, caches = model.extend(tokens[None], caches, [Batch(np.int32([[0]]), length[None], count[None])])
        return caches, model.logits(hidden[0, count - 1])

    # The whole prompt in one call, and then one token in each.
    caches, start = jax.jit(lambda: model.init_caches(pages=1, page_size=32, dtype=jnp.float32))(), 0
    for stop, logprob in enumerate(logprobs, len(prompt)):
        caches, logits = extend(caches, np.resize(text[start:stop], len(prompt)), stop, stop - start)
        assert logprob == pytest.approx(log_softmax(np.float64(logits))[text[stop]], abs=1e-5)
        start = stop


@pytest.mark.slow  # tests/cli/test_cli.py has a case of it
@pytest.mark.parametrize("vocab", [VOCAB - 5, VOCAB + 200])
def test_a_draft_model_may_pad_its_vocabulary_differently(vocab):
    draft = Toy(np.pad(NEARLY_TOY.table, ((0, 0), (0, 200)), constant_values=1)[:, :vocab])
    in_both = [Request([token], banned_tokens=range(VOCAB - 5, VOCAB)) for token in range(4)]
    completions = run(TOY, requests := in_both + mixed_requests(2, 4), draft=draft, **TIGHT)
    assert_greedy(TOY, requests, completions)
    assert acceptance(completions[:4]) > 0.2


def test_lookup_copies_after_the_longest_and_then_the_latest_match():
    cases = {
        (1, 2, 3, 4, 5, 9, 3, 6, 2, 3): [4, 5, 9],
        (1, 2, 7, 1, 2, 8, 0, 1, 2): [8, 0, 1],
        (5, 1, 2, 1, 2): [1, 2, 1],
        (4, 4): [4, 4, 4],
        (1, 2, 3): [-1, -1, -1],
        (1,): [-1, -1, -1],
        (7, 8, 9, 6, *[0] * 600, 7): [8, 9, 6],
    }
    state = admitted(map(Request, cases), Capacity(batch=len(cases), max_length=1024))
    drafts, _ = jax.jit(PromptLookup.propose)(PromptLookup(length=3), state.memory, state.rows, (), state.rows.length)
    assert drafts.tolist() == list(cases.values())


@pytest.mark.parametrize("make", [lambda: PromptLookup(length=0), lambda: DraftModel(TOY, length=16)])
def test_a_draft_length_out_of_range_is_refused(make):
    with pytest.raises(ValueError, match=r"length=\d+ must be a whole number from 1 to 15"):
        make()


class UntrainedHead(nnx.Module):
    def __init__(self, model, rngs):
        self.features, self.embed = model.config.features, model.embed
        self.mix = nnx.Linear(2 * self.features, self.features, rngs=rngs)
        self.attention = DecoderAttention(self.features, 2, 1, 64, rotary=model.config.rotary, rngs=rngs)

    def init_caches(self, **sizes):
        return [self.attention.init_cache(**sizes)]

    def extend(self, tokens, hidden, caches, batches):
        x = self.mix(jnp.concatenate([self.embed(tokens), hidden], axis=-1))
        attended, cache = self.attention.extend(x, caches[0], batches[0])
        return x + attended, [cache]

    def logits(self, hidden):
        return self.embed.attend(hidden)


@pytest.mark.hub
@pytest.mark.slow
def test_no_drafter_changes_the_greedy_output_of_smollm2_360m():
    cases = json.loads((Path(__file__).parents[1] / "cases/generate/smollm2-135m.json").read_text())
    model = models.load("HuggingFaceTB/SmolLM2-360M-Instruct", dtype=jnp.float32)
    prompts = [case["prompt_ids"][:40] for case in cases["cases"]] * 2
    options = {"cache_dtype": jnp.float32, "page_size": 16, "max_batch": 4, "max_new_tokens": 40}
    options |= {"repetition_penalty": 1.1, "frequency_penalty": [0.1] * 4 + [0.0] * 4, "presence_penalty": 0.1}

    stops = [completion.tokens[20:23] for completion in generate(model, prompts, **options)[:2]]
    options["stop_sequences"] = [stop for stop in stops if stop]
    plain = generate(model, prompts, **options)
    assert {"stop_sequence", "length"} <= {completion.finish_reason for completion in plain}

    head = DraftHead(UntrainedHead(model, nnx.Rngs(0)))
    for draft in models.load(cases["model"], dtype=jnp.float32), PromptLookup(), head:
        with expect_preemption():
            completions = generate(model, prompts, draft=draft, pages=8, **options)
        assert texts(completions) == texts(plain)
        assert all(completion.drafted for completion in completions) or isinstance(draft, PromptLookup)
        assert draft is head or len({completion.accepted for completion in completions}) > 1
