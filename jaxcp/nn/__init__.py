"""Flax modules that give the same result on any mesh."""

from jaxcp.nn.conv import CausalConv3d, Conv2d, ConvCache, UpsampleConv2d
from jaxcp.nn.linear import Linear, random_weight
from jaxcp.nn.norms import LayerNorm, RMSNorm, layer_norm, rms_norm
from jaxcp.nn.patch_conv import Patch, PatchCache, PatchConv2d
from jaxcp.nn.rope import apply_rope, rope_order, rope_table
from jaxcp.nn.stack import Stack
from jaxcp.nn.video_norms import ChannelNorm, GroupNorm

__all__ = [
    "CausalConv3d",
    "ChannelNorm",
    "Conv2d",
    "ConvCache",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Patch",
    "PatchCache",
    "PatchConv2d",
    "RMSNorm",
    "Stack",
    "UpsampleConv2d",
    "apply_rope",
    "layer_norm",
    "random_weight",
    "rms_norm",
    "rope_order",
    "rope_table",
]
