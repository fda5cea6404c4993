"""`jaxcp train`."""

import atexit
import contextlib
import functools
import gc
import logging
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import jaxcp
from jaxcp_models import catalog
from jaxcp_models.cli import options
from jaxcp_models.cli.options import option
from jaxcp_models.loading.pipelines import check_mesh
from jaxcp_models.weights.specs import parse_specs


def train(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A folder of clips with .txt captions, or with a table.")
    ],
    out: Annotated[Path, option("The run's folder. One that exists is resumed.", "RUN", "-o", "--out")],
    model: options.Model = None,
    preset: options.PresetName = None,
    steps: Annotated[int | None, option("The step to stop at. Default: 1000.")] = None,
    batch: Annotated[int | None, option("Clips in a step, over all devices. Default: 1.")] = None,
    accumulate: Annotated[
        int | None, option("Cut a batch into so many passes, to save memory. Default: as needed.")
    ] = None,
    seed: Annotated[int | None, option("For the clips' order and the noise. Default: 0.")] = None,
    lora_rank: Annotated[int | None, option("Train a LoRA of this rank, and not every weight.")] = None,
    lora_alpha: Annotated[float | None, option("Scale the LoRA by alpha / rank. Default: the rank.")] = None,
    lora_targets: Annotated[
        str | None, option("The layers to adapt, such as q,k,v,o. Default: all in the blocks.", "NAME,...")
    ] = None,
    lora: Annotated[list[str] | None, option("A LoRA to go on from. Repeatable.", "F[:STRENGTH]")] = None,
    fp8: Annotated[bool | None, option("Keep a LoRA's frozen base in 8 bits.", None, "--fp8/--no-fp8")] = None,
    expert: Annotated[str | None, option("Which of two experts to train.", "high|low")] = None,
    lr: Annotated[float | None, option("The learning rate. Default: by the model's width.")] = None,
    warmup_steps: Annotated[int | None, option("Steps over which the rate rises. Default: 10.")] = None,
    lr_decay: Annotated[str | None, option("How it then falls to 0. Default: none.", "cosine|linear|none")] = None,
    decay_steps: Annotated[int | None, option("The step at which it reaches 0. Default: the first --steps.")] = None,
    weight_decay: Annotated[float | None, option("AdamW's. Default: 0.01.")] = None,
    clip_norm: Annotated[float | None, option("The largest norm of a gradient; 0 for any. Default: 1.")] = None,
    ema: Annotated[float | None, option("Export a moving average with this decay, such as 0.999.")] = None,
    shift: Annotated[float | None, option("How far levels crowd toward high noise. Default: as in sampling.")] = None,
    caption_dropout: Annotated[float | None, option("The share of captions left empty. Default: 0.1.")] = None,
    frames: Annotated[int | None, option("The most frames in a window of a clip. Default: the model's.")] = None,
    height: Annotated[int | None, option("Default: each clip's own, up to the model's area.")] = None,
    width: Annotated[int | None, option("Default: each clip's own, up to the model's area.")] = None,
    windows: Annotated[int | None, option("The most windows to take of a long clip. Default: 8.")] = None,
    as_is: Annotated[
        bool | None,
        option("Keep each clip's own rate and size, and its first frames only.", None, "--as-is/--no-as-is"),
    ] = None,
    repeats: Annotated[list[str] | None, option("Show some clips N times an epoch. Repeatable.", "[PATH=]N")] = None,
    trigger: Annotated[str | None, option("A word to start every caption with.", "WORD")] = None,
    save_every: Annotated[int | None, option("Steps between checkpoints; 0 for the last alone. Default: 100.")] = None,
    keep: Annotated[int | None, option("How many checkpoints to keep. Default: 2.")] = None,
    sample_every: Annotated[int | None, option("Steps between sample videos. Default: none.")] = None,
    sample_prompt: Annotated[
        list[str] | None, option("Their prompt. Repeatable. Default: a clip's caption.", "TEXT")
    ] = None,
    held_out: Annotated[str | None, option("Clips to measure the loss on, and never train on.", "DATA")] = None,
    held_out_every: Annotated[int | None, option("Steps between those measurements. Default: 100.")] = None,
    dit: options.Dits = None,
    vae: options.Vae = None,
    text_encoder: options.TextEncoder = None,
    tokenizer: options.Tokenizer = None,
    image_encoder: options.ImageEncoder = None,
    dtype: options.Dtype = None,
    devices: options.Devices = None,
    layout: options.Layout = None,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
) -> None:
    """Fine-tune a model on captioned clips. The same command again resumes, on any mesh."""
    given = dict(locals())
    # Imported here, as optax would slow the start of every other command.
    from jaxcp_models.training import loop
    from jaxcp_models.training.folder import absolute
    from jaxcp_models.training.origin import Origin
    from jaxcp_models.training.settings import Settings, check_options
    from jaxcp_models.training.start import prepare_run

    origin = Origin(**{name: given[name] for name in Origin._fields})
    given["lora"] = [spec.label() for spec in parse_specs(lora)] or None
    given["held_out"] = None if held_out is None else absolute(held_out)
    given["trigger"] = None if trigger is None else " ".join(trigger.split())
    chosen = {name: given[name] for name in Settings.__dataclass_fields__ if given[name] is not None}
    check_options(chosen)
    _quieten_orbax()
    jaxcp.join_hosts(coordinator, num_processes, process_id)
    mesh = options.set_up_devices(devices, layout, demo=catalog.is_demo(model))
    if mesh is not None:
        check_mesh(mesh, devices)
    with contextlib.ExitStack() as stack:
        with jaxcp.notes_held():
            options.mention_cpu_devices(devices, mesh)
            setup = prepare_run(data, out, origin, chosen, dtype, mesh, devices, stack)
        last = setup.start.settings.steps
        if setup.start.step >= last:
            jaxcp.note(f"{out} is at step {setup.start.step} already; give a larger --steps to go on")
            return
        setup.describe()
        loop.run(setup)
    jaxcp.note(f"saved step {last}; try: jaxcp generate PROMPT --model {shlex.quote(str(out))} -o out.mp4")


@functools.cache
def _quieten_orbax() -> None:
    """Drop the hundreds of lines that Orbax prints about a failed read or write, which gets one line of ours."""
    for name in "absl", "asyncio":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine '.*' was never awaited", RuntimeWarning)  # writes that never began
    atexit.register(gc.collect)  # drops them while that filter still holds
    report = sys.unraisablehook

    def report_unless_abandoned(lost: "sys.UnraisableHookArgs") -> None:
        if str(lost.exc_value) != "Event loop is closed":  # as each write that was under way finds, when it ends
            report(lost)

    sys.unraisablehook = report_unless_abandoned
