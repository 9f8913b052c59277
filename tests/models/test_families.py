import dataclasses

import pytest
import transformers

from jaxattn.models.families import FAMILIES
from jaxattn.models.hf_config import config_from_hf
from jaxattn.rotary import Linear, Plain
from tests.models.checkpoints import LLAMA, SIZES

SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("llama", {"sliding_window": 8}, None),
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, None),
        ("mistral", {"sliding_window": 8, "layer_types": [FULL, SLIDING]}, (None, 8)),
        ("ministral", {"sliding_window": 8, "layer_types": [SLIDING, FULL]}, (8, None)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, None),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": True}, (8, 8)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}, (None, 8)),
        ("qwen3", {"sliding_window": 8, "use_sliding_window": True}, (None, None)),
        ("gemma2", {}, (4096, None)),
        ("gemma3_text", {"num_hidden_layers": 7, "sliding_window": 8}, (8, 8, 8, 8, 8, None, 8)),
        ("gemma3_text", {"sliding_window_pattern": 2}, (4096, None)),
        ("phi3", {}, None),
        ("phi3", {"sliding_window": 8}, (8, 8)),
        ("qwen3", {"sliding_window": 8, "use_sliding_window": True, "layer_types": [SLIDING, FULL]}, (8, None)),
    ],
)
def test_each_family_has_its_own_rule_for_windows(family, settings, windows):
    assert config_from_hf(SIZES | settings | {"model_type": family}).windows == windows


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_settings_are_those_that_transformers_fills_in(family):
    sizes = {"vocab_size": 200_000, "hidden_size": 3072, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 32}
    filled = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    assert config_from_hf(sizes | {"model_type": family}) == config_from_hf(filled)


@pytest.mark.parametrize(("family", "head_dim"), [("llama", 8), ("mistral", 8), ("qwen2", 8), ("qwen3", 128)])
def test_an_absent_head_size_is_the_familys_default(family, head_dim):
    config = config_from_hf(SIZES | {"model_type": family})
    assert config.head_dim == config.rotary.head_dim == head_dim


def test_whole_numbers_may_be_written_with_a_point():
    clean = SIZES | {"model_type": "llama", "eos_token_id": 7}
    pointed = {name: float(value) if isinstance(value, int) else value for name, value in clean.items()}
    assert repr(config_from_hf(pointed)) == repr(config_from_hf(clean))


def test_null_sizes_are_derived():
    config = config_from_hf(SIZES | {"model_type": "llama", "num_key_value_heads": None, "head_dim": None})
    assert (config.kv_heads, config.head_dim) == (4, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2' is not supported; the supported types are llama, mistral"),
        ({"model_type": ["llama"]}, r"model_type=\['llama'\] is not supported"),
        ({"model_type": "deepseek_v3", "n_routed_experts": 256}, "'deepseek_v3' is not .* a mixture of experts"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "'mixtral' is not .* a mixture of experts"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "attention=True makes .* an encoder"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation='relu' is not supported"),
        ({"model_type": "gemma2", "attn_logit_softcapping": -1}, "attn_logit_softcapping=-1 must be"),
        ({"model_type": "phi3", "rotary_dim": 4}, "rotary_dim=4 is not supported"),
        ({"model_type": "youtu", "v_head_dim": None}, "the config has no v_head_dim"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised weights are not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"hidden_size": None}, "the config has no hidden_size"),
        ({"hidden_size": "32"}, "hidden_size='32' must be .* integer"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 must be .* at least 1"),
        ({"num_hidden_layers": 3_000_000}, "num_hidden_layers=3000000 must be at most 1024"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps='1e-5' must be a finite number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings='false' must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id='</s>' must be a token id"),
        ({"layer_types": [FULL]}, "layer_types=.* for each of 2 layers"),
        ({"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear", "factor": float("nan")}}, "factor=nan must be a finite number"),
        ({"layer_types": "full_attention"}, "layer_types='full_attention' must be a list"),
        ({"layer_types": [FULL, "chunked_attention"], "sliding_window": None}, "chunked_attention"),
        ({"is_causal": False}, "is_causal=False makes the model an encoder"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is not supported, since transformers' mistral"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5 is not supported"),
        ({"rotary_pct": 0.5}, "partial_rotary_factor=0.5 is not supported"),
        ({"rotary_dim": 4}, "rotary_dim=4 is not supported"),
        ({"rope_interleave": True}, "rope_interleave=True is not supported"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type='alibi' is not supported"),
        ({"no_rope_layers": [0, 0]}, "no_rope_layers=.* is not supported"),
        ({"use_logn_attn": True, "seq_length": 8}, "use_logn_attn=True is not supported"),
    ],
)
def test_settings_that_would_not_be_reproduced_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        config_from_hf(SIZES | {"model_type": "mistral"} | settings)


def test_fields_of_other_architectures_may_be_present_if_they_change_nothing():
    neutral = {"is_causal": True, "partial_rotary_factor": 1.0, "rotary_dim": 8, "position_embedding_type": "rope"}
    assert config_from_hf(LLAMA | neutral) == config_from_hf(LLAMA)


def test_gemma_3s_older_config_gives_two_rotaries_and_its_stated_context():
    older = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    config = config_from_hf(SIZES | older | {"model_type": "gemma3_text", "sliding_window_pattern": 2})
    assert [(rotary.base, rotary.variant) for rotary in config.rotary] == [(1e4, Plain()), (1e6, Linear(factor=8))]
    assert (config.max_length, config.head_dim, config.attention_scale) == (131072, 256, 1 / 16)


ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}


@pytest.mark.parametrize(
    ("settings", "max_length"),
    [
        ({}, 64),
        ({"max_position_embeddings": None}, None),
        ({"max_sequence_length": 48}, 48),
        ({"model_max_length": 100}, 100),
        ({"rope_scaling": {"type": "linear", "factor": 2.5}}, 160),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 128),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 256),
        ({"rope_scaling": {"type": "yarn", "factor": 4} | ORIGINAL}, 128),
        ({"rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4} | ORIGINAL}, 64),
        ({"rope_scaling": LONGROPE | ORIGINAL}, 64),
        ({"rope_scaling": LONGROPE} | ORIGINAL, 32),
    ],
)
def test_the_context_is_worked_out_as_in_vllm(settings, max_length):
    assert config_from_hf(LLAMA | {"max_position_embeddings": 64} | settings).max_length == max_length


@pytest.mark.parametrize("max_length", [0, 2.5, True])
def test_a_context_must_be_a_count(max_length):
    with pytest.raises(ValueError, match=f"max_length={max_length} must be"):
        dataclasses.replace(config_from_hf(LLAMA), max_length=max_length)
