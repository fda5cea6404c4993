"""Time `jaxcp convert` on 10 GB, beside a plain copy, and watch its memory: `python -m benchmarks.convert FOLDER`.

FOLDER needs 31 GB free, and Linux. The checkpoint is Wan2.1 1.3B with random weights and 5 of umT5's 24 layers, in the
authors' files. Each run starts with its source out of the page cache and ends when its result is on the disk.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.weights import write_wan
from jaxcp.checkpoint import read_tensors
from jaxcp_models.encoders.t5 import T5Config

ROUNDS = 3


def flush(folder: Path) -> None:
    """Wait for a folder's files to reach the disk, and drop them from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command: list[object], result: Path) -> tuple[float, float, int]:
    """A command's wall time, its CPU time, and its peak anonymous memory, sampled every 5 ms."""
    start, used, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with subprocess.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"this failed: {process.args}")
    flush(result)
    return time.perf_counter() - start, sum(os.times()[2:4]) - used, peak


def main(scratch: Path) -> None:
    """Run the commands in turn, several times, since a disk's speed drifts. Print each one's median and range."""
    source, store, out = (scratch / name for name in ("source", "store", "out"))
    write_wan(source, T5Config(layers=5), b"{}")
    largest = max(x.nbytes for path in source.glob("*.pth") for x in read_tensors(path).values())
    convert = [sys.executable, "-m", "jaxcp_models.cli", "convert"]
    size = sum(path.stat().st_size for path in source.rglob("*"))
    print(f"{size / 1e9:.1f} GB; the largest tensor has {largest / 1e9:.2f} GB", flush=True)
    commands = {
        "`cp -r`": (["cp", "-r", "--reflink=never", source, out], out),
        "the authors' files to a store": ([*convert, source, store], store),
        "a store to the authors' files": ([*convert, store, out, "--to", "original"], out),
        "the authors' files to diffusers": ([*convert, source, out, "--to", "diffusers"], out),
        "a store to diffusers, `--dtype fp16`": ([*convert, store, out, "--to", "diffusers", "--dtype", "fp16"], out),
    }
    runs: dict[str, list[tuple[float, float, int]]] = {label: [] for label in commands}
    for label, (command, result) in list(commands.items()) * ROUNDS:
        shutil.rmtree(result, ignore_errors=True)
        os.sync()
        flush(scratch)
        runs[label].append(measure(command, result))
    for label, figures in runs.items():
        wall, used, peak = np.array(figures).T
        times = f"{np.median(used):.0f} s | {np.median(wall):.0f} s ({wall.min():.0f} to {wall.max():.0f})"
        print(f"| {label} | {peak.max() / 1e9:.2f} GB | {times} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        main(Path(folder))
