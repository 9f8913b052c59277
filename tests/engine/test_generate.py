import contextlib
import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import beam_search, generate, models
from jaxattn.engine.requests import make_requests
from jaxattn.rotary import Rotary
from jaxattn.step import Capacity, DraftHead, PromptLookup, Relaxed, Request, ThinkingLimit
from tests.slow import slow
from tests.step.fixtures import expect_preemption
from tests.step.toys import (
    STATES,
    TOY,
    VOCAB,
    WINDOW,
    Toy,
    ToyHead,
    assert_greedy,
    decode_greedily,
    mixed_requests,
    random_prompts,
    run,
)

CASES = json.loads((Path(__file__).parents[1] / "cases/generate/smollm2-135m.json").read_text())
ROOMY, TIGHT = {"pages": None}, {"pages": 24}


@pytest.mark.parametrize("pool", [ROOMY, TIGHT], ids=["roomy", "tight"])
def test_more_requests_than_rows_each_get_what_they_would_alone(pool):
    requests = mixed_requests(0, 40)
    with expect_preemption() if pool is TIGHT else contextlib.nullcontext():
        completions = run(TOY, requests, **pool)
    assert_greedy(TOY, requests, completions)
    assert {completion.finish_reason for completion in completions} == {"end_token", "stop_sequence", "length"}


def test_a_windowed_model_runs_on_fewer_pages_than_its_text_fills():
    toy = Toy(TOY.table, windows=(WINDOW,))
    requests = [Request(prompt, max_new_tokens=40) for prompt in random_prompts(0, [70, 1, 33, 9])]
    assert_greedy(toy, requests, run(toy, requests, pages=3))


def test_seeded_samples_depend_on_nothing_but_the_request():
    requests = mixed_requests(1, 12, sampled=True)
    together = run(TOY, requests, **ROOMY)
    assert run(TOY, requests[::-1], **TIGHT) == together[::-1]
    assert run(TOY, requests[3:7], **ROOMY) == together[3:7]
    reseeded = run(TOY, [dataclasses.replace(request, seed=request.seed + 1) for request in requests], **ROOMY)
    assert sum(a.tokens != b.tokens for a, b in zip(together, reseeded, strict=True)) > 8


@pytest.mark.parametrize("samples", [3, 6])
def test_samples_differ_but_not_with_the_pool(samples):
    requests = [
        Request(prompt, temperature=1.5, max_new_tokens=20, seed=0) for prompt in random_prompts(2, [1, 33, 9, 60])
    ]
    completions = run(TOY, requests, samples=samples, **ROOMY)
    assert len({tuple(completion.tokens) for completion in completions}) == 4 * samples
    assert completions[::samples] == run(TOY, requests, **ROOMY)
    assert completions == run(TOY, requests, samples=samples, **TIGHT)


def test_every_greedy_sample_continues_its_own_prompt():
    requests = mixed_requests(3, 9)
    assert_greedy(TOY, [r for r in requests for _ in range(3)], run(TOY, requests, samples=3, **TIGHT))


def test_nan_logits_end_only_their_own_row():
    toy = Toy(np.where(np.arange(STATES)[:, None] % 40 == 0, np.float32("nan"), TOY.table))
    requests = mixed_requests(4, 20)
    completions = run(toy, requests, **TIGHT)
    assert_greedy(toy, requests, completions)
    assert 3 < sum(completion.finish_reason == "nan" for completion in completions) < 17


@pytest.mark.usefixtures("single_steps")
def test_updates_come_as_tokens_do_and_each_stays_as_it_was():
    requests, seen = [Request(prompt, max_new_tokens=30) for prompt in random_prompts(0, [5] * 4)], []
    completions = run(TOY, requests, on_update=lambda i, c: seen.append((i, c)), **ROOMY)
    updates = [(update.tokens, update.finish_reason) for index, update in seen if index == 2]
    assert [len(tokens) for tokens, _ in updates] == list(range(1, 31))
    assert all(tokens == completions[2].tokens[: len(tokens)] for tokens, _ in updates)
    assert [reason for _, reason in updates] == [None] * (len(updates) - 1) + ["length"]


def test_ten_times_the_requests_take_no_more_tracing_or_memory_and_ten_times_the_steps():
    def measure(requests):
        seconds, held = set(), []

        def watch(_, completion):
            seconds.add(completion.seconds)
            held.append(sum(array.nbytes for array in jax.live_arrays()))

        run(TOY, requests, on_update=watch)
        return len(seconds), max(held)

    requests = mixed_requests(5, 16)
    steps, held = measure(requests)
    with jax.no_tracing(True):
        more_steps, more_held = measure(requests * 10)
    assert more_steps <= 11 * steps
    assert more_held <= held


def test_options_take_one_value_or_one_for_each_prompt():
    prompts = [[1], np.array([2, 3])]
    shared = make_requests(prompts, {"stop": ["a", "b"], "banned_tokens": [4, 5], "stop_sequences": [[6], [7, 8]]})
    assert shared[1] == Request([2, 3], stop=["a", "b"], banned_tokens=[4, 5], stop_sequences=[[6], [7, 8]])
    own = {
        "seed": np.array([1, 2]),
        "end_tokens": [None, ()],
        "stop": ["a", ["b", "c"]],
        "banned_tokens": [[4], []],
        "stop_sequences": [[], [[6]]],
    }
    assert make_requests(prompts, own) == [
        Request([1], seed=1, stop="a", banned_tokens=[4]),
        Request([2, 3], seed=2, end_tokens=(), stop=["b", "c"], stop_sequences=[[6]]),
    ]


def test_the_models_end_tokens_are_the_default_and_a_model_without_any_is_refused():
    plain, *_ = decode_greedily(TOY, Request([1]))
    own, none = run(Toy(TOY.table, end_tokens=(plain[3],)), [Request([1]), Request([1], end_tokens=())])
    assert (own.tokens, own.finish_reason, none.tokens) == (plain[: plain.index(plain[3]) + 1], "end_token", plain)

    @jax.tree_util.register_static
    class Endless:
        vocab_size, init_caches, extend, logits = VOCAB, TOY.init_caches, TOY.extend, TOY.logits

    with pytest.raises(ValueError, match="model is a Endless, which has no end_tokens"):
        generate(Endless(), [[1]])


@pytest.mark.parametrize("decode", [generate, lambda *args, **options: beam_search(*args, beams=2, **options)[0]])
def test_a_models_context_ends_a_completion_and_refuses_a_prompt_unless_max_length_overrides_it(decode):
    decode = functools.partial(
        decode, Toy(TOY.table, (None,), max_length=64), max_new_tokens=10**6, cache_dtype=jnp.float32
    )
    cut, *_ = decode([[1] * 60])
    assert (len(cut.tokens), cut.finish_reason) == (4, "length")
    with pytest.raises(ValueError, match=r"prompts\[0\]: the prompt has 302 tokens.* max_length=64"):
        decode([[1] * 302])
    assert len(decode([[1] * 302], max_length=305)[0].tokens) == 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Misdeclared:
    """Its `windows` says 4, and its layer looks back 11 tokens, of which 5 are sink tokens."""

    toy: Toy
    windows, vocab_size, end_tokens = (4,), VOCAB, ()

    def init_caches(self, **sizes):
        return self.toy.init_caches(**sizes)

    def extend(self, tokens, caches, batches):
        return self.toy.extend(tokens, caches, batches)

    def logits(self, hidden):
        return self.toy.logits(hidden)


def test_the_caches_say_what_to_keep_sink_tokens_included_whatever_the_model_declares():
    toy = Toy(TOY.table, windows=(11,), sinks=5)
    requests = [Request(prompt, max_new_tokens=40) for prompt in random_prompts(0, [70, 1, 33, 9])]
    assert_greedy(toy, requests, run(Misdeclared(toy), requests, pages=5))


@pytest.mark.parametrize("draft", [slow(PromptLookup()), DraftHead(ToyHead(TOY.table))], ids=type)
def test_jaxs_strictest_and_widest_settings_change_nothing(draft):
    requests = mixed_requests(6, 4)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("raise"):
        assert_greedy(TOY, requests, run(TOY, requests, draft=draft))


def test_sizes_may_be_arrays():
    from_arrays = Capacity(batch=np.int64(2), max_length=8, pages=jnp.array(4), max_top_logprobs=jnp.array(3))
    assert {from_arrays} == {Capacity(batch=2, max_length=8, pages=4, max_top_logprobs=3)}


@pytest.mark.parametrize("decode", [generate, beam_search])
def test_a_models_name_is_no_model(decode):
    with pytest.raises(ValueError, match=r"model is a str, which has no vocab_size; .*models\.load"):
        decode("a name", [[1]])


def test_no_prompts_give_no_completions():
    assert generate(TOY, []) == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, r"prompts\[1\]: prompt is empty"),
        ([[1], [2, VOCAB]], {}, rf"prompts\[1\]: prompt holds token {VOCAB}, but"),
        ([[-1]], {}, "prompt holds token -1"),
        ([[1.5, 2]], {}, "prompt holds 1.5, which is not a token id"),
        (["hello"], {}, "prompt='hello' must be a list of token ids"),
        ([1, 2], {}, "prompt=1 must be a list of token ids"),
        ("hello", {}, "prompts='hello' must be a list of prompts"),
        ([[1], [1] * 200], {"pages": 3}, r"prompts\[1\]: a prompt of 200 tokens .* needs 4 pages of 64, but pages=3"),
        ([[1], [1]], {"temperature": [1.0, -1.0]}, r"prompts\[1\]: temperature=-1.0 must be a number from 0"),
        ([[1]], {"temperature": float("nan")}, "temperature=nan"),
        ([[1]], {"temperature": [1.0, 1.0]}, "temperature has 2 values for 1 prompts"),
        ([[1]], {"top_p": 1.5}, "top_p=1.5"),
        ([[1]], {"top_k": 2.5}, "top_k=2.5 must be a whole number"),
        ([[1]], {"seed": -1}, "seed=-1"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty=0"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens=0"),
        ([[1]], {"max_new_tokens": 10**400}, "max_new_tokens=1000"),
        ([[1]], {"min_new_tokens": 33}, "min_new_tokens=33 is above max_new_tokens=32"),
        ([range(10**10)], {}, "prompt has 10000000000 entries; give at most 16777216"),
        ([[1]], {"end_tokens": range(10**10)}, "end_tokens has 10000000000 entries; give at most 256"),
        ([[1]], {"stop": ["a"] * 257}, "stop has 257 entries; give at most 256"),
        ([[1]], {"stop_sequences": [[1] * 257]}, r"stop_sequences\[0\] has 257 entries"),
        ([[1]], {"end_tokens": [VOCAB]}, "end_tokens holds token"),
        ([[1]], {"stop_sequences": ["stop"]}, r"stop_sequences\[0\]='stop' must be a list of token ids"),
        ([[1]], {"stop_sequences": [[1] * 300]}, "at most 256"),
        ([[1]], {"banned_tokens": range(VOCAB)}, "leaves no token to choose"),
        ([[1]], {"thinking": ThinkingLimit(max_tokens=1, end_token=VOCAB)}, "thinking holds token"),
        ([[1]], {"pages": 0}, "pages=0"),
        ([[1]], {"max_batch": 0}, "max_batch=0"),
        ([[1]], {"samples": 0}, "samples=0"),
        ([[1]] * 1000, {"samples": 2**20}, "samples=1048576 of 1000 prompts are more than 16777216 completions"),
        ([[1]] * 64, {"max_new_tokens": 10**7}, "comes to 10000001 tokens, and the model gives no context"),
        (
            [[1]] * 64,
            {"max_new_tokens": 10**7, "max_length": 2**23, "max_batch": 64},
            "64 rows of 8388608 tokens are more than",
        ),
        ([[1]], {"max_length": 1}, "max_length=1 must be"),
        ([[1]], {"seed": 0.5}, "seed=0.5 must be a whole number .* one JAX key, or None"),
        ([[1]], {"stop": "a"}, r"stop=\('a',\) needs a tokenizer"),
        ([[1]], {"stop": [""]}, "must be a string that is not empty"),
        ([[1]], {"tokenizer": "gpt2"}, "tokenizer is a str"),
        ([[1]], {"implementation": "xla"}, "implementation='xla' needs a model whose extend takes"),
        ([[1]], {"draft": "small"}, "draft='small' must be a model or a drafter"),
        ([[1]], {"draft": PromptLookup}, r"must be a model or a drafter, such as .*PromptLookup\(\)"),
        ([[1]], {"draft": Toy(np.zeros((STATES, VOCAB + 2000)))}, "draft has a vocab_size that is 2000 from"),
        ([[1]], {"relaxed": Relaxed()}, "draft=None"),
        ([[1]], {"relaxed": True, "draft": PromptLookup()}, "relaxed=True must be"),
    ],
)
def test_bad_requests_are_refused_by_name(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        generate(TOY, prompts, **options)


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"topp is not an option.*top_p"):
        generate(TOY, [[1]], topp=0.5)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_transformers_as_one_batch_and_under_preemption():
    model, cases = models.load(CASES["model"], dtype=jnp.float32), CASES["cases"]
    prompts, expected = [case["prompt_ids"] for case in cases], [case["continuation_ids"] for case in cases]

    # The pool lets the four prompts start together, and is four pages short of their output.
    options = {"cache_dtype": jnp.float32, "end_tokens": (), "max_batch": 4, "page_size": 16, "pages": 21}
    with expect_preemption():
        completions = generate(model, prompts, **options)
    assert [completion.tokens for completion in completions] == expected
    for completion, case in zip(completions, cases, strict=True):
        np.testing.assert_allclose(completion.logprobs, np.array(case["top_logprobs"])[:, 0], atol=1e-3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Looping(Toy):
    """Its logits go through a `while_loop` whose condition is a bare flag, which a CUDA graph runs out of order."""

    def logits(self, hidden):
        def halve(loop):
            _, turns, logits = loop
            return turns < 2, turns + 1, logits / 2

        return jax.lax.while_loop(lambda loop: loop[0], halve, (hidden.sum() >= 0, 0, 8 * super().logits(hidden)))[2]


def test_a_model_may_have_a_loop_of_its_own():
    requests = mixed_requests(7, 8)
    assert_greedy(TOY, requests, run(Looping(TOY.table), requests))


@pytest.mark.gpu
def test_a_model_shaped_like_llama_8b_gives_the_logprobs_of_its_dense_pass():
    sizes = {"features": 4096, "mlp_features": 14336, "layers": 32, "q_heads": 32, "kv_heads": 8, "head_dim": 128}
    rotary = Rotary.from_hf_config({"head_dim": 128, "rope_theta": 5e5})
    model = models.Decoder(models.Config(vocab_size=128256, rotary=rotary, **sizes), rngs=nnx.Rngs(0))
    prompts = np.random.default_rng(0).integers(128256, size=(2, 100)).tolist() * 2
    completions = generate(model, prompts, max_new_tokens=40, temperature=1.0, seed=0)
    assert [completion.cached for completion in completions] == [0, 0, 64, 64]
    texts = np.array([prompt + completion.tokens for prompt, completion in zip(prompts, completions, strict=True)])
    dense = jax.jit(lambda model: jax.nn.log_softmax(model(texts)[:, 99:-1]))(model)
    expected = np.take_along_axis(np.asarray(dense), texts[:, 100:, None], axis=2)[..., 0]
    # Logits spread by 1, and 32 layers of bfloat16 move them by a few hundredths.
    np.testing.assert_allclose([completion.logprobs for completion in completions], expected, atol=0.25)


@pytest.mark.parametrize("cache_dtype", ["(int8, int4)", slow(jnp.int4)])
def test_four_bit_caches_give_the_same_tokens_with_drafts_and_shared_pages(cache_dtype):
    sizes = {"vocab_size": 9, "features": 32, "mlp_features": 32, "layers": 1, "q_heads": 2, "kv_heads": 1}
    model = models.Decoder(models.Config(**sizes, head_dim=16, rotary=None), dtype=jnp.float32, rngs=nnx.Rngs(0))
    prompts, options = [[1, 2, 3] * 4 + [n] for n in range(3)], {"cache_dtype": cache_dtype, "page_size": 4}
    plain = generate(model, prompts, max_new_tokens=12, max_batch=1, **options)
    drafted = generate(model, prompts, max_new_tokens=12, draft=PromptLookup(), **options)
    assert [x.tokens for x in drafted] == [x.tokens for x in plain]
    assert (sum(x.accepted for x in drafted) > 0, drafted[-1].cached) == (True, 12)
    exact = model.logprobs(jnp.array(prompts[0] + plain[0].tokens))[13:]
    assert 1e-4 < np.abs(exact - np.array(plain[0].logprobs)).max() < 0.3
