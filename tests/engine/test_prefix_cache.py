import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import Engine, models
from jaxattn.engine.prefix_cache import PageDigests
from jaxattn.rotary import DynamicNTK, Plain, Rotary
from jaxattn.step import DraftHead, Request
from tests.step.toys import TOY, ToyHead, assert_greedy, random_prompts

PAGE = 4
SIZES = {"max_length": 128, "max_batch": 4, "page_size": PAGE, "cache_dtype": jnp.float32}


def cached(engine, *prompts, **options):
    """How much of each prompt was reused, once its completion is known to be right."""
    completions = engine.generate(prompts, max_new_tokens=1, **options)
    assert_greedy(TOY, [Request(prompt, max_new_tokens=1) for prompt in prompts], completions)
    return [completion.cached for completion in completions]


def test_each_later_turn_computes_only_its_new_tokens_and_at_most_one_page():
    engine, history = Engine(TOY, **SIZES), []
    for turn, message in enumerate(random_prompts(0, [21, 7, 4, 9, 1, 6])):
        request = Request(history + message, max_new_tokens=7 + turn)
        [completion] = engine.generate([request.prompt], max_new_tokens=request.max_new_tokens)
        assert_greedy(TOY, [request], [completion])
        assert len(request.prompt) - completion.cached <= len(message) + PAGE
        history += message + completion.tokens


def test_requests_that_arrive_together_compute_a_common_prefix_once():
    system, *questions = random_prompts(0, [90] + [3] * 10)
    assert cached(Engine(TOY, **SIZES), *(system + question for question in questions)) == [0] + [88] * 9


def test_a_prompt_that_others_wait_for_is_not_fed_token_by_token():
    engine = Engine(TOY, **SIZES | {"max_batch": 32})
    leader, *_ = engine.add(Request([1] * 13), samples=33)
    assert leader in engine.poll()


def test_a_follower_takes_over_when_the_request_that_it_waits_for_is_cancelled():
    engine, request = Engine(TOY, **SIZES), Request(*random_prompts(0, [100]), max_new_tokens=3)
    leader, *followers = engine.add(request, samples=3)
    completions = engine.poll()
    engine.cancel(leader)
    while engine.is_busy:
        completions |= engine.poll()
    assert_greedy(TOY, [request] * 2, [completions[id] for id in followers])


def test_a_prompt_that_is_wholly_cached_feeds_its_last_page_again():
    engine, [prompt] = Engine(TOY, **SIZES), random_prompts(0, [17])
    assert [cached(engine, prompt[:length])[0] for length in (17, 16, 17, 4, 5)] == [0, 12, 16, 0, 4]


def test_a_page_is_found_only_behind_its_whole_past():
    engine, (a, b, common) = Engine(TOY, **SIZES), random_prompts(0, [PAGE, PAGE, 13])
    assert [cached(engine, start + common)[0] for start in (a, b, a + b, a)] == [0, 0, PAGE, 16]


def test_texts_that_a_weak_hash_confuses_get_different_digests():
    texts = [1, 2, 0], [2, 1, 0], [0, 3, 0], [0, 33, 0], [257, 2, 0], [1 + 2**16, 2, 0], [12, 3, 0], [1, 23, 0]
    digests = [PageDigests(text, 2, salt=salt, tokens_ahead=0).all() for text in texts for salt in (0, 1)]
    assert len({digest for [digest] in digests}) == 2 * len(texts)


def test_the_least_recently_used_text_is_evicted_first_and_nothing_is_preempted_for_it():
    engine, (a, b, c, d) = Engine(TOY, pages=24, **SIZES), random_prompts(0, [29] * 4)
    assert [cached(engine, prompt)[0] for prompt in (a, b, c, a, d, a, c)] == [0, 0, 0, 28, 0, 28, 28]
    assert cached(engine, b)[0] < 28
    assert (engine._loop.evictions > 0, engine._loop.preemptions) == (True, 0)


@pytest.mark.slow
def test_a_heads_page_is_reused_only_before_the_same_next_token():
    """A prediction head's cache holds, at each position, the token after it."""
    engine, [start] = Engine(TOY, draft=DraftHead(ToyHead(TOY.table)), **SIZES), random_prompts(0, [16])
    completions = [engine.generate([[*start, token]], max_new_tokens=12)[0] for token in (1, 2, 2)]
    assert [completion.cached for completion in completions] == [0, 12, 16]
    assert all(completion.accepted == completion.drafted > 0 for completion in completions)


@pytest.mark.parametrize(
    ("variant", "reused"),
    [(Plain(), 8), (DynamicNTK(factor=8, trained_length=14), 0), (DynamicNTK(factor=8, trained_length=15), 8)],
    ids=type,
)
def test_keys_that_depend_on_the_prompts_length_serve_only_prompts_of_that_length(variant, reused):
    sizes = {"vocab_size": 24, "features": 8, "mlp_features": 8, "layers": 1, "q_heads": 1, "kv_heads": 1}
    config = models.Config(head_dim=8, rotary=Rotary(head_dim=8, base=10, variant=variant), **sizes)
    model, [prompt] = models.Decoder(config, dtype=jnp.float32, rngs=nnx.Rngs(0)), random_prompts(0, [15])
    engine = Engine(model, **SIZES)
    _, longer, again = (engine.generate([prompt[:length]], max_new_tokens=1)[0] for length in (9, 15, 15))
    assert (longer.cached, again.cached) == (reused, 12)
    best = jax.jit(lambda model: jax.nn.log_softmax(model(np.array(prompt))[-1]).max())(model)
    np.testing.assert_allclose(longer.logprobs + again.logprobs, [best] * 2, atol=1e-5)
