"""Time jaxcp beside diffusers on this machine, with random weights: `python -m benchmarks.run [CASE ...]`.

A GPU runs the full sizes in bf16. A CPU runs reduced sizes in float32. Each side has a process of its own, so neither
holds the other's memory. A case is a module in `cases/` with `describe(full)`, `ours(full)` and `peer(full, compiled)`;
the last two return the function to time.
"""

import argparse
import importlib
import importlib.metadata
import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jaxcp import atomic_path

HERE = Path(__file__).parent
CASES = sorted(path.stem for path in (HERE / "cases").glob("[a-z]*.py"))
DEFAULT = ["wan_forward", "wan_forward_fp8", "wan_decode", "skyreels_causal_forward", "wan_train_step"]
GPU_MINUTES = 9.5


class Worker(subprocess.Popen):
    """A process of `benchmarks.worker`. It starts on its imports at once, and leaves the device alone until asked."""

    def __init__(self, *args: str) -> None:
        command = [sys.executable, "-m", "benchmarks.worker", *args]
        super().__init__(command, cwd=HERE.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ready(self) -> None:
        """Wait for the imports."""
        while self.stdout and self.stdout.readline() not in ("ready\n", ""):
            pass

    def result(self, seconds: float) -> Any:
        """Let it work, for so long at most."""
        if not self.returncode:  # a peer that two cases share may have failed already
            output, _ = self.communicate("go\n", timeout=min(max(seconds, 0), 10**6))
        if self.returncode:
            raise subprocess.CalledProcessError(self.returncode, self.args)
        return json.loads(output.splitlines()[-1])

    def __exit__(self, *_: Any) -> None:
        self.kill()
        super().__exit__(*_)


def parse() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: the 1.3B models'")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="time the uncompiled peer too")
    parser.add_argument("--minutes", type=float, help=f"stop after so long; default: {GPU_MINUTES} on a GPU")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; use {', '.join(CASES)}")
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return args


def record(device: str, name: str, result: dict[str, Any]) -> None:
    """Print a case's figures, and merge them into `results/<device>.json`."""
    path = HERE / "results" / f"{re.sub(r'[^a-z0-9]+', '-', device.lower())}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    versions = {package: importlib.metadata.version(package) for package in ("jax", "torch", "diffusers")}
    row = "_".join(filter(None, [name, os.environ.get("JAXCP_ATTENTION")]))
    results[row] = result | {"speedup": round(result["peer_ms"] / result["jaxcp_ms"], 2), "versions": versions}
    print(row, json.dumps(results[row]), flush=True)
    path.parent.mkdir(exist_ok=True)
    with atomic_path(path) as draft:
        draft.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    """Run the cases, one process on the device at a time. One that fails does not stop the rest."""
    start, args = time.monotonic(), parse()
    with Worker("device") as worker:
        device = worker.result(math.inf)
    full, sides = device != "cpu", ["peer", *["peer_eager"] * args.eager, "jaxcp"]
    deadline = start + 60 * (args.minutes or (GPU_MINUTES if full else math.inf))
    cases = {name: importlib.import_module(f"benchmarks.cases.{name}") for name in args.cases or DEFAULT}
    work = {(n, side): (side, x.ours if side == "jaxcp" else x.peer) for n, x in cases.items() for side in sides}
    workers, measured, errors = {}, {}, []
    with ExitStack() as stack:
        for (name, side), key in work.items():
            if key not in workers:  # two cases may have the same peer
                workers[key] = stack.enter_context(Worker(side, name, str(args.repeats), *["full"] * full))
        for worker in workers.values():
            worker.ready()
        for index, (name, case) in enumerate(cases.items()):
            result = {"work": case.describe(full)}
            try:
                for side in sides:
                    if (key := work[name, side]) not in measured:
                        measured[key] = workers[key].result(deadline - time.monotonic())
                    result |= measured[key]
                record(device, name, result)
            except subprocess.CalledProcessError:
                errors.append(f"{name} ({side}) failed, with the error above")
            except subprocess.TimeoutExpired:
                errors.append(f"time is up; for the rest, run python -m benchmarks.run {' '.join([*cases][index:])}")
                break
    print(f"{(time.monotonic() - start) / 60:.1f} minutes in all")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
