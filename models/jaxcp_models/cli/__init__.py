"""The `jaxcp` command."""

import signal
import sys
from collections.abc import Sequence

import typer

from jaxcp import InputError
from jaxcp_models.cli.convert import convert
from jaxcp_models.cli.generate import generate
from jaxcp_models.cli.train import train
from jaxcp_models.cli.vae import decode, encode

app = typer.Typer(
    help="Video diffusion in JAX, split over any number of devices.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(lambda: None)
for command in (generate, encode, decode, train, convert):
    app.command()(command)


def run(args: Sequence[str]) -> int:
    """Run a command line, and return its exit status: 2 after bad input, which gets one line."""
    try:
        return app(list(args) or ["--help"], prog_name="jaxcp", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer does not export the class of its usage errors
        if not (usage or isinstance(error, InputError | OSError)):
            raise
        print("jaxcp: error:", *(usage() if usage else str(error)).split(), file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2


def main() -> None:
    """The entry point."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial files are removed
    sys.exit(run(sys.argv[1:]))
