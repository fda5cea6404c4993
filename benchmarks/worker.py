"""One side of one case, for `benchmarks.run`: it imports, says "ready", waits for a line, and prints its figures."""

import importlib
import json
import resource
import statistics
import sys
import time
from types import ModuleType

import jax

GIB = 2**30


def measure(case: ModuleType, side: str, full: bool, repeats: int) -> dict[str, float]:
    """The median time after warm-up, the time of the first call, and the peak memory."""
    if side == "jaxcp":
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


def main(side: str, name: str, repeats: str, full: str = "") -> None:
    """The imports of all workers run at once, so none of them may touch the device."""
    case = importlib.import_module(f"benchmarks.cases.{name}")
    if side != "jaxcp":
        for module in ("torch._inductor.compile_fx", "diffusers.models.transformers", "diffusers.models.autoencoders"):
            importlib.import_module(module)
    print("ready", flush=True)
    if sys.stdin.readline():
        print(json.dumps(measure(case, side, bool(full), int(repeats))))


if __name__ == "__main__":
    if sys.argv[1] == "device":
        print(json.dumps(jax.devices()[0].device_kind))
    else:
        main(*sys.argv[1:])
