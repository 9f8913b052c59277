"""Rotary position embeddings, as pure functions of positions and a static `Rotary`."""

from jaxattn.rotary.apply import apply_rotary, apply_rotary_tables, scale_queries
from jaxattn.rotary.mrope import MRope
from jaxattn.rotary.positions import collapse_vision_span, token_positions
from jaxattn.rotary.query_scaling import LogN, LogSteps
from jaxattn.rotary.settings import Rotary
from jaxattn.rotary.variants import (
    DynamicNTK,
    Frequencies,
    Linear,
    Llama3,
    LongRope,
    Plain,
    Proportional,
    QwenDynamicNTK,
    Variant,
    Yarn,
)

__all__ = [
    "DynamicNTK",
    "Frequencies",
    "Linear",
    "Llama3",
    "LogN",
    "LogSteps",
    "LongRope",
    "MRope",
    "Plain",
    "Proportional",
    "QwenDynamicNTK",
    "Rotary",
    "Variant",
    "Yarn",
    "apply_rotary",
    "apply_rotary_tables",
    "collapse_vision_span",
    "scale_queries",
    "token_positions",
]
