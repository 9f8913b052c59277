"""An engine's model, drafter and new weights, checked."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxattn.batch import Batch
from jaxattn.cache import KVCache
from jaxattn.checks import check_bool
from jaxattn.engine.placement import Placement
from jaxattn.models.precision import decoding_copy
from jaxattn.step import Drafter, DraftModel, Model, Relaxed

type Keywords = tuple[tuple[str, Any], ...]


def as_drafter(draft: Model | Drafter | None, relaxed: Relaxed | None, model: Model) -> Drafter | None:
    if not isinstance(relaxed, Relaxed | None):
        raise ValueError(f"relaxed={relaxed!r} must be a jaxattn.step.Relaxed or None")
    if draft is None:
        if relaxed:
            raise ValueError("relaxed is a test for drafts, but draft=None; give a draft, or leave relaxed out")
        return None
    if isinstance(draft, type) or not (isinstance(draft, Drafter) or hasattr(draft, "vocab_size")):
        raise ValueError(f"draft={draft!r:.60} must be a model or a drafter, such as jaxattn.step.PromptLookup()")
    drafter = draft if isinstance(draft, Drafter) else DraftModel(draft)
    # Embeddings are often padded, but a large gap means another tokenizer, whose drafts would never be accepted.
    gap = abs(drafter.model.vocab_size - model.vocab_size) if isinstance(drafter, DraftModel) else 0
    if gap > max(1024, model.vocab_size // 10):
        raise ValueError(
            f"draft has a vocab_size that is {gap} from the model's {model.vocab_size}; "
            "draft with a model that has the same tokenizer"
        )
    return drafter


def model_keywords(model: Model, implementation: str | None, batch_invariant: bool) -> tuple[Keywords, Keywords]:
    """Those for the model's `extend`, and those for its `logits`."""
    check_bool("batch_invariant", batch_invariant)
    both: Keywords = (("batch_invariant", True),) if batch_invariant else ()
    keywords = {
        "extend": both if implementation is None else (*both, ("implementation", implementation)),
        "logits": both,
    }
    for method, pairs in keywords.items():
        for name, value in pairs:
            try:
                inspect.signature(getattr(model, method)).bind_partial(**{name: value})
            except TypeError:
                raise ValueError(
                    f"{name}={value!r} needs a model whose {method} takes that keyword and passes it to its layers"
                ) from None
    return keywords["extend"], keywords["logits"]


def for_decoding[M](placement: Placement, cache_sizes: dict[str, Any], model: M) -> M:
    """The model with its weights in the types that it computes in."""
    with placement.entered():
        return decoding_copy(model, **cache_sizes)


def check_not_donated(model: object, draft: object = None) -> None:
    for name, weights, way_out in ("model", model, "set_model"), ("draft", draft, "a new engine"):
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(weights)):
            raise ValueError(
                f"the {name}'s weights have been deleted, as a jit does to those that are donated to it; "
                f"give the weights that the jit returned to {way_out}"
            )


def check_same_shapes(model: Model, last: Any) -> None:
    """Refuse weights of other types than `last`, which has the `jax.typeof` of each of a model's."""
    way_out = "give a model of the same class, settings and shapes, or make a new engine"
    new, old = (dict(jax.tree.leaves_with_path(x)) for x in (model, last))
    for path in (path for path in new if path in old):
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (jax.typeof(new[path]), old[path]))
        if found != wanted:
            raise ValueError(f"model{jax.tree_util.keystr(path)} is {found}, but the engine's is {wanted}; {way_out}")
    if jax.tree.structure(model) != jax.tree.structure(last):  # type: ignore[operator]
        raise ValueError(
            f"model is a {type(model).__name__} of another structure than the engine's; {way_out}. "
            "An NNX model must also be in the same mode, which train() and eval() set"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithKeywords:
    """A `Model` whose `extend` and `logits` always get some keywords."""

    model: Any
    for_extend: Keywords = dataclasses.field(metadata={"static": True})
    for_logits: Keywords = dataclasses.field(metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return self.model.end_tokens

    @property
    def _stable_length(self) -> int:
        return getattr(self.model, "_stable_length", 0)

    def init_caches(self, **sizes: Any) -> list[KVCache]:
        return self.model.init_caches(**sizes)

    def extend(self, tokens: Array, caches: Sequence[KVCache], batches: Sequence[Batch]) -> tuple[Array, list[KVCache]]:
        return self.model.extend(tokens, caches, batches, **dict(self.for_extend))

    def logits(self, hidden: Array) -> Array:
        return self.model.logits(hidden, **dict(self.for_logits))
