"""Writers of GGUF files, through the gguf package."""

import gguf
import numpy as np


def gguf_blocks(name, shape, seed=0):
    """Random blocks of any format, with tame scales. The gguf package cannot quantise to the K formats."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    rng, count = np.random.default_rng(seed), np.prod(shape) // values
    blocks = rng.integers(0, 256, (count, size), np.uint8)
    for at in {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "Q8_0": [0], "Q4_0": [0], "Q5_0": [0]}.get(name, [0, 2]):
        blocks[:, at : at + 2] = rng.uniform(-1e-4, 1e-4, (count, 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, arrays, formats):
    """Write `arrays`, some in `formats`, as ComfyUI-GGUF would. Returns the values that the file stands for."""
    writer, values = gguf.GGUFWriter(path, "wan"), {}
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    for seed, (name, value) in enumerate(arrays.items()):
        kind, shape = gguf.GGMLQuantizationType[formats.get(name, "F32")], value.shape
        if shape[-1] % (block := gguf.GGML_QUANT_SIZES[kind][0]):
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
            value = value.reshape(-1, block)
        codes = gguf_blocks(kind.name, value.shape, seed) if "K" in kind.name else gguf.quantize(value, kind)
        writer.add_tensor(name, codes, raw_dtype=kind)
        values[name] = gguf.dequantize(codes, kind).reshape(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
