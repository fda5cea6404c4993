"""The `jaxcp` command."""

import gc
import os
import signal
import sys
import textwrap
import traceback
from collections.abc import Sequence

import typer

from jaxcp import InputError
from jaxcp.parallel import lost_a_peer, process_count, wait_for_hosts
from jaxcp_models.cli.check import check
from jaxcp_models.cli.convert import convert
from jaxcp_models.cli.generate import generate
from jaxcp_models.cli.plan import plan
from jaxcp_models.cli.train import train
from jaxcp_models.cli.vae import decode, encode
from jaxcp_models.planning.advice import ran_out_of_memory
from jaxcp_models.planning.hardware import USABLE

app = typer.Typer(
    help="Video diffusion in JAX, split over any number of devices.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(lambda: None)
for command in (generate, encode, decode, train, convert, plan, check):
    app.command()(command)


def run(args: Sequence[str]) -> int:
    """Run a command line, and return its exit status: 2 after bad input, which gets one line."""
    try:
        status = app(list(args) or ["--help"], prog_name="jaxcp", standalone_mode=False) or 0
        if not status:
            wait_for_hosts()  # so that none reports success before the first has written its files
        return status
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer does not export the class of its usage errors
        if usage or isinstance(error, InputError | OSError):
            message, status = usage() if usage else str(error), 1 if isinstance(error, OSError) else 2
        elif lost_a_peer(error):
            cause, status = textwrap.shorten(str(error), 300), 1
            message = f"another process of this job has stopped ({cause}); see its log, then start them all again"
        elif ran_out_of_memory(error):
            message, status = (
                "out of memory; stop other programs on the devices, or use a smaller clip or more devices",
                2,
            )
        else:
            raise
        print("jaxcp: error:", *message.split(), file=sys.stderr, flush=True)
        return status


def _unwind(number: int, _: object) -> None:
    """Leave by an exception, so that partial files are removed. A second signal must not cut that short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    """The entry point."""
    signal.signal(signal.SIGTERM, _unwind)
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(USABLE)  # JAX would take only three quarters of a GPU
    if "latency_hiding" not in (flags := os.environ.get("XLA_FLAGS", "")):  # before Hopper, no transfer would overlap
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_enable_latency_hiding_scheduler=true".strip()
    gc.freeze()  # the imports' objects would be searched again and again, and for half a second at exit
    status = 1
    try:
        status = run(sys.argv[1:])
    except BaseException:
        if process_count() == 1:
            raise
        traceback.print_exc()
    if status and process_count() > 1:
        os._exit(status)  # JAX's own exit waits five minutes for the others, and they for this one
    sys.exit(status)
