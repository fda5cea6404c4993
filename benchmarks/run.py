"""Time jaxcp beside diffusers on this machine, with random weights: `python -m benchmarks.run [CASE ...]`.

A GPU runs the full sizes in bf16. A CPU runs reduced sizes in float32. Each side has a process of its own, so neither
holds the other's memory. A case is a module in `cases/` with `describe(full)`, `ours(full)` and `peer(full, compiled)`;
the last two return the function to time.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
CASES = sorted(path.stem for path in (HERE / "cases").glob("[a-z]*.py"))
DEFAULT = [name for name in CASES if name not in ("mochi_forward", "wan14b_forward")]  # those of 1.3B models
GIB = 2**30


def measure(name: str, side: str, full: bool, repeats: int) -> dict[str, float]:
    """The median time after warm-up, the time of the first call, and the peak memory."""
    case = importlib.import_module(f"benchmarks.cases.{name}")
    if side == "jaxcp":
        import jax

        call, wait = case.ours(full), jax.block_until_ready
        peak = lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"]  # noqa: E731
    else:
        import torch

        if full and not torch.cuda.is_available():
            sys.exit("JAX sees a GPU and PyTorch does not; install a CUDA build of PyTorch")
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.recompile_limit = 256
        call, peak = case.peer(full, side == "peer"), torch.cuda.max_memory_allocated
        wait = lambda _: torch.cuda.synchronize() if full else None  # noqa: E731
    seconds = []
    for turn in range(repeats + 2):
        if turn == 2 and full and side != "jaxcp":  # or the workspaces that cudnn.benchmark tried would count
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        wait(call())
        seconds.append(time.perf_counter() - start)
    memory = peak() if full else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {"ms": 1000 * statistics.median(seconds[2:]), "first_call_s": seconds[0], "peak_gib": memory / GIB}
    return {f"{side}_{key}": round(value, 2) for key, value in figures.items()}


def in_process(*args: str) -> Any:
    """The last line that this script prints for `args`."""
    command = [sys.executable, "-m", "benchmarks.run", *args]
    done = subprocess.run(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    """Run the cases, and merge their figures into `results/<device>.json`. One that fails does not stop the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: the 1.3B models'"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="time the uncompiled peer too")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--full", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; use {', '.join(CASES)}")
    if args.side == "device":
        import jax

        return print(json.dumps(jax.devices()[0].device_kind))
    if args.side:
        return print(json.dumps(measure(args.cases[0], args.side, args.full, args.repeats)))
    device = in_process("--side", "device")
    full = device != "cpu"
    path = HERE / "results" / f"{re.sub(r'[^a-z0-9]+', '-', device.lower())}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "diffusers")}
    options, measured, failed = ["--repeats", str(args.repeats), *["--full"] * full], {}, []
    for name in args.cases or DEFAULT:
        case = importlib.import_module(f"benchmarks.cases.{name}")
        result = {"work": case.describe(full)}
        try:
            for side in ["peer"] + ["peer_eager"] * args.eager + ["jaxcp"]:
                work = side, case.ours if side == "jaxcp" else case.peer  # two cases may have the same peer
                if work not in measured:
                    measured[work] = in_process(name, "--side", side, *options)
                result |= measured[work]
        except subprocess.CalledProcessError:
            failed.append(f"{name} ({side})")
            continue
        row = "_".join(filter(None, [name, os.environ.get("JAXCP_ATTENTION")]))
        results[row] = result | {"speedup": round(result["peer_ms"] / result["jaxcp_ms"], 2), "versions": versions}
        print(row, json.dumps(results[row]), flush=True)
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".tmp").replace(path)
    if failed:
        sys.exit(f"these failed, with the errors above: {', '.join(failed)}")


if __name__ == "__main__":
    main()
