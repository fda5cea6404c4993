"""What would fit, where a job does not."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

import jaxcp
from jaxcp_models.planning.hardware import CARDS, Hardware, in_gib
from jaxcp_models.planning.plan import ERROR, Job, Plan, choose

T = TypeVar("T")
Fits = Callable[[Job, Hardware], bool]


def _generates(job: Job, hardware: Hardware) -> bool:
    return choose(job, hardware).fits


def remedies(job: Job, hardware: Hardware, fits: Fits = _generates) -> list[str]:
    """Changes that are each enough alone: the least of each kind."""
    preset, change = job.preset, dataclasses.replace
    sixteen = hardware.dtype if hardware.dtype.itemsize == 2 else jaxcp.resolve_dtype("bf16")
    dtypes = [(f"--dtype {'fp16' if sixteen == np.float16 else 'bf16'}", change(job, dtype=sixteen), hardware)]
    flag = "--frames" if preset.overlap is None or fits is not _generates else "--window"
    lengths = [(f"{flag} {n}", change(job, frames=n), hardware) for n in range(job.frames, 1, -preset.time_stride)]
    sides = [
        [max(1, side * k // 16 // preset.grid) * preset.grid for side in (job.height, job.width)] for k in range(16)
    ]
    areas = [(f"--height {h} --width {w}", change(job, height=h, width=w), hardware) for h, w in sides[:2:-1]]
    counts, cards = [], []
    if hardware.platform != "cpu":
        for count in (hardware.count * 2**k for k in range(1, 7)):
            per_host = Hardware.named(f"{hardware.name}:{count}").per_host if hardware.card else min(count, 8)
            counts.append((f"{count} of these devices", job, change(hardware, count=count, per_host=per_host)))
        others = sorted((card.gib, name) for name, card in CARDS.items() if card.platform == hardware.platform)
        cards = [(str(other), job, other) for other in (Hardware.named(f"{n}:{hardware.count}") for _, n in others)]
    kinds = dtypes, lengths[:: max(1, len(lengths) // 64)], areas, counts, cards
    return [found for kind in kinds if (found := next((text for text, *case in kind if fits(*case)), None))]  # type: ignore[arg-type]


def shortfall(
    what: str, needed: int, job: Job, hardware: Hardware, fits: Fits = _generates, also: tuple[str, ...] = ()
) -> str:
    """One line that says what is missing, and what would fit."""
    ways = [*also, *remedies(job, hardware, fits)]
    fix = f"any one of these would fit: {'; '.join(ways)}" if ways else "use a smaller model, or larger devices"
    return f"{what} needs about {in_gib(needed)} on each device, and {in_gib(hardware.memory)} are free; {fix}"


def refuse(plan: Plan) -> None:
    """Refuse a clip that cannot fit, even if the formulas err."""
    if plan.peak > plan.hardware.memory * (1 + ERROR):
        raise jaxcp.InputError(shortfall("this clip", plan.peak, plan.job, plan.hardware))


def check(plan: Plan, strict: bool = True) -> None:
    """Warn of a clip that may not fit. A limit that the user set is not `strict`: the devices may well have more."""
    if strict:
        refuse(plan)
    if plan.hardware.memory and not plan.fits:
        jaxcp.note(shortfall("going on, though this clip", plan.peak, plan.job, plan.hardware))


def advised(items: Iterator[T], plan: Plan) -> Iterator[T]:
    """`items`, but running out of memory while making them ends in advice."""
    try:
        yield from items
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if ran_out_of_memory(error):
            raise jaxcp.InputError(_after_running_out(plan)) from error
        raise


def _after_running_out(plan: Plan) -> str:
    """What to try, now that the devices have shown that they hold less than `plan` needs."""
    less = dataclasses.replace(plan.hardware, memory=int(0.8 * plan.peak))
    ways = ["--memory 0, which saves all that it can"] * (choose(plan.job, less).savings != plan.savings)
    ways += remedies(plan.job, less)
    return (
        f"out of memory, where about {in_gib(plan.peak)} on each device should have done; "
        f"stop other programs on the devices, or try {'; or '.join(ways) or 'a smaller model'}"
    )


def ran_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a device's or the host's refusal to allocate."""
    return isinstance(error, MemoryError) or any(text in str(error) for text in ("RESOURCE_EXHAUSTED", "Out of memory"))
