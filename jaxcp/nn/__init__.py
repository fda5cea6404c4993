"""Flax modules that give the same result on any mesh."""

from jaxcp.nn.linear import Linear, random_weight
from jaxcp.nn.norms import LayerNorm, RMSNorm, layer_norm, rms_norm
from jaxcp.nn.rope import apply_rope, rope_order, rope_table
from jaxcp.nn.stack import Stack

__all__ = [
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "Stack",
    "apply_rope",
    "layer_norm",
    "random_weight",
    "rms_norm",
    "rope_order",
    "rope_table",
]
