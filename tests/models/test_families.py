import pytest

from jaxattn.models.families import config_from_hf
from tests.models.checkpoints import SIZES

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
        ("qwen3", {"sliding_window": 8, "use_sliding_window": True, "layer_types": [SLIDING, FULL]}, (8, None)),
    ],
)
def test_each_family_has_its_own_rule_for_windows(family, settings, windows):
    assert config_from_hf(SIZES | settings | {"model_type": family}).windows == windows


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
        ({"quantization_config": {"quant_method": "awq"}}, "quantised weights are not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "hidden_size='32' must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads=0 must be a whole number, 1 or more"),
        ({"num_hidden_layers": 3_000_000}, "num_hidden_layers=3000000 must be at most 1024"),
        ({"rms_norm_eps": None}, "rms_norm_eps=None must be a number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings='false' must be true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id='</s>' must be a token id"),
        ({"layer_types": [FULL]}, "layer_types=.* for each of 2 layers"),
        ({"layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
    ],
)
def test_settings_that_would_not_be_reproduced_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        config_from_hf(SIZES | {"model_type": "mistral"} | settings)
