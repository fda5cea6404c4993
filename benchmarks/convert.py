"""Time `jaxcp convert` on 10 GB, beside a plain copy, and watch its memory: `python -m benchmarks.convert FOLDER`.

FOLDER needs 31 GB free, and Linux. The checkpoint is Wan2.1 1.3B with random weights and 5 of umT5's 24 layers, in the
authors' files. Each run starts with its source out of the page cache and ends when its result is on the disk.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxcp.checkpoint import Tensor, write_pth, write_safetensors
from jaxcp_models.encoders.t5 import T5Config
from jaxcp_models.parts import Config
from jaxcp_models.wan.config import WanConfig
from jaxcp_models.wan.vae import WanVAEConfig


def weights(config: Config, dtype: type) -> dict[str, Tensor]:
    """Each tensor repeats one block of noise."""
    noise = np.random.default_rng(0).standard_normal(2**20 + 7).astype(dtype)
    shapes = {key.name: key.shape for key in config.keys("original").keys}
    return {name: Tensor(shape, noise.dtype, lambda s=shape: np.resize(noise, s)) for name, shape in shapes.items()}


def write_model(folder: Path) -> int:
    """Write the checkpoint, and return the size of its largest tensor."""
    (folder / "google/umt5-xxl").mkdir(parents=True)
    (folder / "google/umt5-xxl/tokenizer.json").write_text("{}")
    (folder / "config.json").write_text(json.dumps(WanConfig().settings("original")))
    write_safetensors(folder / "diffusion_pytorch_model.safetensors", weights(WanConfig(), np.float32))
    write_pth(folder / "Wan2.1_VAE.pth", weights(WanVAEConfig(), np.float32))
    write_pth(folder / "models_t5_umt5-xxl-enc-bf16.pth", text := weights(T5Config(layers=5), ml_dtypes.bfloat16))
    return max(tensor.nbytes for tensor in text.values())


def flush(folder: Path) -> None:
    """Wait for a folder's files to reach the disk, and drop them from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(label: str, command: list[object], result: Path) -> None:
    """Print a command's wall time, its CPU time, and its peak anonymous memory, sampled every 5 ms."""
    start, used, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"{label} failed")
    flush(result)
    wall, used = time.perf_counter() - start, sum(os.times()[2:4]) - used
    print(f"| {label} | {wall:.1f} s | {used:.1f} s | {peak / 1e9:.2f} GB |", flush=True)


def main(scratch: Path) -> None:
    """Run each conversion once."""
    source, store, out = (scratch / name for name in ("source", "store", "out"))
    largest, convert = write_model(source), [sys.executable, "-m", "jaxcp_models.cli", "convert"]
    flush(source)
    size = sum(path.stat().st_size for path in source.rglob("*"))
    print(f"{size / 1e9:.1f} GB; the largest tensor has {largest / 1e9:.2f} GB", flush=True)
    measure("PyTorch to a store", [*convert, source, store], store)
    for label, command, read in (
        ("cp -r", ["cp", "-r", "--reflink=never", source, out], source),
        ("a store to diffusers, --dtype fp16", [*convert, store, out, "--to", "diffusers", "--dtype", "fp16"], store),
        ("a store to the authors' files", [*convert, store, out, "--to", "original"], store),
    ):
        flush(read)
        measure(label, command, out)
        shutil.rmtree(out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        main(Path(folder))
