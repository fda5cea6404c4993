"""fp8 files as ComfyUI and its trainers write them: a weight is its codes times a scale stored beside it."""

import dataclasses
import json
import math
import re
from contextlib import suppress

import numpy as np

from jaxcp.aliases import Shape
from jaxcp.checkpoint.tensor import Packed, Tensor, Tensors, is_float, one_line
from jaxcp.messages import InputError

_SCALE = re.compile(r"(.+)\.(?:scale_weight|weight_scale)")
_MARK = re.compile(r"(?:.+\.)?(?:scaled_fp8|scale_input|input_scale|comfy_quant)")  # these serve only fp8 products


def fold_scales(tensors: Tensors) -> dict[str, Tensor]:
    """Return the checkpoint with each scale made part of its weight."""
    folded = {}
    for name, tensor in tensors.items():
        if name.endswith(".comfy_quant"):
            _check_recipe(name, tensor)
        if not _MARK.fullmatch(name):
            folded[name] = _with_packed(tensor, tensor) if _is_fp8(tensor) else tensor
    for name, scale in tensors.items():
        match = _SCALE.fullmatch(name)
        if match is None:
            continue
        weight = f"{match[1]}.weight"
        if weight in tensors:
            folded[weight] = _scaled(weight, tensors[weight], scale)
            del folded[name]
    return folded


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.name.startswith("float8")


def _with_packed(tensor: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """Attach to `tensor` the raw bytes of the fp8 `weight` that it comes from, for a device to expand itself."""
    codes = Tensor(weight.shape, np.dtype(np.uint8), lambda: weight.read().view(np.uint8), weight.file)
    read_rows, read_into = weight.read_rows, weight.read_into
    if read_rows and read_into:
        codes = dataclasses.replace(
            codes,
            read_rows=lambda rows: read_rows(rows).view(np.uint8),
            read_into=lambda rows, out: read_into(rows, out.view(weight.dtype)),
            locate=weight.locate,
        )
    return dataclasses.replace(tensor, packed=Packed(weight.dtype.name, codes, scale))


def _scaled(name: str, weight: Tensor, scale: Tensor) -> Tensor:
    """Multiply a weight by its scale as it is read: one number, one for each row, or one for each block of a row."""
    if not (is_float(weight.dtype) and is_float(scale.dtype)):
        raise _unsupported(weight.file, name, f"{weight.dtype} with {scale.dtype} scales")
    count = math.prod(scale.shape)
    by_row = count == 1 or weight.shape[:1] == scale.shape[:1] == (count,)
    if not by_row and not _scales_blocks(scale.shape, weight.shape):
        raise _unsupported(weight.file, name, f"{list(weight.shape)} values with {list(scale.shape)} scales")

    def multiply(codes: np.ndarray, rows: slice | None = None) -> np.ndarray:
        factors = scale.read().astype(np.float32)
        if rows is not None and count > 1:
            factors = factors[rows]
        values = codes.astype(np.float32, order="C").reshape(factors.size, -1)
        with np.errstate(all="ignore"):  # the loader names a tensor that is not finite
            values *= factors.reshape(-1, 1)
        return values.reshape(codes.shape)

    scaled = Tensor(weight.shape, np.dtype(np.float32), lambda: multiply(weight.read()), weight.file)
    if read_codes := weight.read_rows:
        scaled = dataclasses.replace(scaled, read_rows=lambda rows: multiply(read_codes(rows), rows))
    if _is_fp8(weight) and by_row:
        scaled = _with_packed(scaled, weight, scale)
    return scaled


def _scales_blocks(scale: Shape, weight: Shape) -> bool:
    """Tell whether a scale is `[rows, blocks, 1]`, for a matrix whose rows divide into that many blocks."""
    if len(weight) != 2 or len(scale) != 3 or 0 in scale:
        return False
    rows, blocks, last = scale
    return rows == weight[0] and last == 1 and weight[1] % blocks == 0


def _check_recipe(name: str, tensor: Tensor) -> None:
    """Refuse a layer whose ComfyUI settings name anything but plain fp8."""
    recipe = None
    with suppress(ValueError, RecursionError):
        recipe = json.loads(tensor.read().tobytes())
    if not isinstance(recipe, dict) or not str(recipe.get("format")).startswith("float8") or recipe.get("convrot"):
        raise _unsupported(tensor.file, name.removesuffix(".comfy_quant"), one_line(recipe))


def _unsupported(file: str, name: str, how: str) -> InputError:
    return InputError(f"{file}: {name} is quantised as {how}, which jaxcp cannot read; use an fp8 or GGUF file")
