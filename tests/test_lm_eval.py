"""The harness's three kinds of request, against the dense model. bench/harness.py compares a trained one."""

import functools
import json

import jax
import jax.numpy as jnp
import lm_eval
import numpy as np
import pytest
import transformers
from lm_eval.api.instance import Instance

from bench import harness
from jaxattn import models
from jaxattn.lm_eval import JaxattnLM
from tests.models.chain import IDS, write_chain

TOKENIZER_CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
CONTEXT = 24


def test_the_harness_finds_the_model_and_gets_the_dense_models_results(tmp_path):
    folder = write_chain(tmp_path, [":", "▁", "<0x35>", "<0x0A>"], tokenizer_config=TOKENIZER_CONFIG)
    arguments = f"pretrained={folder},dtype=float32,cache_dtype=float32,max_batch=2,max_length={CONTEXT}"
    arguments += ",trust_remote_code=True"
    tasks = harness.tasks([(2, 3), (7, 9)], [text := "a long text that takes more than one window: 5"])
    found = lm_eval.simple_evaluate("jaxattn", arguments, tasks, device="cuda:0", batch_size=4, bootstrap_iters=0)

    # This model's next token depends on the last alone, so cutting a context changes nothing.
    model, encode = models.load(folder, jnp.float32), functools.partial(models.load_tokenizer(folder).encode)
    logprobs = np.float64(jax.nn.log_softmax(model(jnp.arange(model.vocab_size))))

    def logprob(tokens):
        return logprobs[tokens[:-1], tokens[1:]].sum()

    samples = found["samples"]
    assert samples["perplexity"][0]["filtered_resps"] == pytest.approx([logprob([IDS["<s>"], *encode(text).ids])])
    for sample in samples["choice"]:
        choices = sample["doc"]["choices"]
        expected = [pytest.approx(logprob([IDS[":"], *encode(choice).ids[1:]]), abs=1e-4) for choice in choices]
        assert [*map(tuple, sample["filtered_resps"])] == [*zip(expected, [x == "5" for x in choices], strict=True)]
    assert [sample["filtered_resps"] for sample in samples["generation"]] == [[" 5"]] * 2
    assert found["results"]["generation"]["exact_match,none"] == 0.5
    assert (found["config"]["model_dtype"], found["config"]["cache_dtype"]) == ("float32", "float32")


def test_until_and_stop_both_apply_and_repeats_differ_under_one_seed(tmp_path):
    folder = write_chain(tmp_path, [":", "▁", "<0x35>", "<0x0A>"], tokenizer_config=TOKENIZER_CONFIG)
    model = JaxattnLM(folder, dtype="float32", cache_dtype="float32", max_batch=2, max_length=CONTEXT)

    def generate(context, repeats=1, **options):
        request = Instance("generate_until", {}, (context, {"max_gen_toks": 8, **options}), 0)
        return model.generate_until([request] * repeats)

    assert generate(":", until=["5"], stop="never") == generate(":", until=["never"], stop=["5"]) == [" "]
    first, again = (generate("m", repeats=3, do_sample=True, seed=1) for _ in range(2))  # letters at random
    assert (first, len(set(first))) == (again, 3)


def test_generation_stops_at_the_tokenizers_end_token_whatever_the_models_are(tmp_path):
    model = models.load(write_chain(tmp_path, [":", "ok", "<|end|>"]), jnp.float32)
    assert IDS["<|end|>"] not in model.end_tokens
    tokenizer = transformers.TokenizersBackend(tokenizer_file=str(tmp_path / "tokenizer.json"), eos_token="<|end|>")
    harness_model = JaxattnLM(model, tokenizer, cache_dtype="float32", max_batch=2, max_length=CONTEXT)
    assert harness_model.generate_until([Instance("generate_until", {}, (":", {"max_gen_toks": 8}), 0)]) == ["ok"]


@pytest.mark.parametrize("is_usual", [False, True])
@pytest.mark.parametrize("add_bos_token", [None, False, True])
def test_add_bos_token_overrules_the_tokenizer_as_in_the_hf_model(tmp_path, add_bos_token, is_usual):
    path = write_chain(tmp_path, tokenizer_config=TOKENIZER_CONFIG) / "tokenizer.json"
    if not is_usual:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    model = JaxattnLM(tmp_path, add_bos_token=add_bos_token, max_batch=2, max_length=CONTEXT)
    given = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
    expected = [IDS["<s>"]] * given.get("add_bos_token", is_usual) + [IDS["▁ok"]]
    assert (
        model.tok_encode("ok")
        == transformers.TokenizersBackend.from_pretrained(tmp_path, **given).encode("ok")
        == expected
    )
    assert model.tok_encode("<s>ok").count(IDS["<s>"]) == 1


def test_a_tokenizer_with_nothing_to_put_before_a_text_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no bos_token or eos_token"):
        JaxattnLM(write_chain(tmp_path))


def test_an_unknown_argument_is_refused_before_anything_is_loaded():
    with pytest.raises(TypeError, match="parallelize is not an argument"):
        JaxattnLM("no such model", parallelize=True)


def test_a_model_of_ones_own_needs_a_tokenizer():
    with pytest.raises(ValueError, match="pretrained is a object, which has no tokenizer; pass tokenizer="):
        JaxattnLM(object())
