"""Run `jaxcp generate` and say what it cost: `python -m benchmarks.generate PROMPT -o OUT --model ...`.

Its progress bars give each stage's time. Run it twice, for a cold start and for one from the compile cache.
"""

import resource
import sys
import time

import jax

from jaxcp_models import cli


def main() -> None:
    """Print the times and the peaks."""
    compiling, start = [], time.perf_counter()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(
            seconds * event.endswith(("mlir_module_duration", "backend_compile_duration"))
        )
    )
    sys.argv.insert(1, "generate")
    try:
        cli.main()  # which also sets a GPU's memory share and XLA's flags
    except SystemExit as stop:
        if stop.code:
            raise
    print(
        f"{time.perf_counter() - start:.1f} s, of which {sum(compiling):.1f} s lowering, compiling or reading the cache"
    )
    print(f"host: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB resident at most")
    if stats := jax.local_devices()[0].memory_stats():
        print(f"device: {stats['peak_bytes_in_use'] / 2**30:.2f} GiB at most")


if __name__ == "__main__":
    main()
