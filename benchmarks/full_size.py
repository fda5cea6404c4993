"""Write Wan2.1 T2V 1.3B with random weights, in the published files: `python -m benchmarks.full_size FOLDER`.

It takes 17 GB. flan-T5's tokenizer stands in for umT5's. The video is noise, but time and memory are the real model's.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from jaxcp_models.encoders.t5 import T5Config
from jaxcp_models.parts import Config
from jaxcp_models.wan.config import WanConfig
from jaxcp_models.wan.vae import WanVAEConfig


def weights(config: Config, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Values that keep activations near 1. Each tensor repeats one block of noise, which is far quicker to draw."""
    noise, tensors = torch.randn(2**20 + 7, generator=torch.Generator().manual_seed(0)), {}
    for key in config.keys("original").keys:
        tensor = torch.empty(key.shape, dtype=dtype)
        fan_in, block = tensor[0].numel(), noise.roll(len(tensors))
        block = block / fan_in**0.5 if fan_in > 1 else 0.1 * block + (not key.name.endswith("bias"))
        for piece in tensor.view(-1).split(len(block)):
            piece.copy_(block[: len(piece)])
        tensors[key.name] = tensor
    return tensors


def main(folder: Path) -> None:
    """Write the folder."""
    (folder / "google/umt5-xxl").mkdir(parents=True)
    shutil.copy(hf_hub_download("google/flan-t5-small", "tokenizer.json"), folder / "google/umt5-xxl")
    (folder / "config.json").write_text(json.dumps(WanConfig().settings("original")))
    save_file(weights(WanConfig(), torch.float32), folder / "diffusion_pytorch_model.safetensors")
    torch.save(weights(WanVAEConfig(), torch.float32), folder / "Wan2.1_VAE.pth")
    torch.save(weights(T5Config(), torch.bfloat16), folder / "models_t5_umt5-xxl-enc-bf16.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
