import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import Engine, Rotary
from jaxattn.engine.prefix_cache import reads_prompt_lengths
from jaxattn.engine.program import create_state
from jaxattn.models import Config, Decoder
from jaxattn.rotary import DynamicNTK, Plain
from jaxattn.step import PromptLookup, Relaxed
from tests.step.fixtures import expect_preemption
from tests.step.toys import TOY

pytestmark = pytest.mark.optimised  # Fused operations are what could change the bits.
ON_GPU = jax.default_backend() == "gpu"
SCALE = 16 if ON_GPU else 1  # A GPU takes 256 requests of up to 1,300 tokens, so that rows have several splits.


@pytest.mark.slow
def test_a_request_has_the_same_bits_in_any_batch_and_through_score():
    sizes = {"vocab_size": 300 * SCALE**2, "features": 64 * SCALE, "mlp_features": 96 * SCALE, "layers": 2}
    config = Config(q_heads=4, kv_heads=2, head_dim=64, rotary=Rotary(head_dim=64), use_qk_norm=True, **sizes)
    model = Decoder(dataclasses.replace(config, windows=(None, 40 * SCALE)), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    rng, count = np.random.default_rng(0), 16 * SCALE
    common = rng.integers(5, size=35 * SCALE).tolist()
    prompts = [
        common[: rng.integers(len(common))] + rng.integers(5, size=n).tolist()
        for n in rng.integers(1, 30 * SCALE, count)
    ]
    options = {
        "max_new_tokens": rng.integers(1, 256 if ON_GPU else 64, count).tolist(),
        "temperature": rng.choice([0.0, 0.3, 1.0], count).tolist(),
        "top_p": [1, 1, 1, 0.9] * (count // 4),
        "min_p": [0.05, 0, 0, 0] * (count // 4),
        # With a bias the text repeats, and drafts are accepted. A row without any option is drawn in another way.
        "logit_bias": [None, dict.fromkeys(range(3), 8.0), None, dict.fromkeys(range(3), 8.0)] * (count // 4),
        "top_logprobs": 2,
        "seed": 0,
    }

    def engine(**settings):
        return Engine(model, batch_invariant=True, max_length=128 * SCALE, page_size=16, **settings)

    def bits(completions):
        return [(x.tokens, x.logprobs, x.top_tokens, x.top_logprobs) for x in completions]

    wide, tight = engine(max_batch=count), engine(max_batch=3 * SCALE, pages=512 if ON_GPU else 8, draft=PromptLookup())
    expected = wide.generate(prompts, **options)
    with expect_preemption():
        drafted = tight.generate(prompts, **options)
    reused = wide.generate(prompts, **options)
    assert sum(x.accepted for x in drafted) > 0
    assert sum(x.cached for x in reused) > sum(x.cached for x in expected) > 0
    for completions in drafted, reused, *([engine(max_batch=8).generate(prompts, **options)] if ON_GPU else []):
        assert bits(completions) == bits(expected)
        assert [x.sampler_logprobs for x in completions] == [x.sampler_logprobs for x in expected]
    wide.release()
    assert bits(wide.score(prompts, [x.tokens for x in expected], 2)) == bits(expected)


@pytest.mark.parametrize(("variant", "is_read"), [(Plain(), False), (DynamicNTK(factor=2, trained_length=8), True)])
def test_prompts_of_different_lengths_share_pages_unless_the_keys_depend_on_that(variant, is_read):
    sizes = {"vocab_size": 8, "features": 8, "mlp_features": 8, "layers": 1, "q_heads": 1, "kv_heads": 1}
    model = Decoder(Config(head_dim=64, rotary=Rotary(head_dim=64, variant=variant), **sizes), rngs=nnx.Rngs(0))
    runner = Engine(model, batch_invariant=True, max_length=64, max_batch=1)._loop.runner
    assert reads_prompt_lengths(runner.program, create_state.eval_shape(runner.program, runner.capacity)) == is_read


def test_what_cannot_be_invariant_is_refused():
    with pytest.raises(ValueError, match="batch_invariant=True needs a model whose extend takes that keyword"):
        Engine(TOY, batch_invariant=True)
    with pytest.raises(ValueError, match="batch_invariant='yes' must be True or False"):
        Engine(TOY, batch_invariant="yes")
    with pytest.raises(ValueError, match="relaxed makes the output depend on the drafts"):
        Engine(TOY, batch_invariant=True, draft=PromptLookup(), relaxed=Relaxed())
