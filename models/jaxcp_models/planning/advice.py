"""What would fit, where a job does not."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

import jaxcp
from jaxcp_models.planning.hardware import CARDS, MOST, Hardware, in_gib
from jaxcp_models.planning.plan import ERROR, Job, Plan, choose

T = TypeVar("T")
Fits = Callable[[Job, Hardware], bool]


def _generates(job: Job, hardware: Hardware) -> bool:
    return choose(job, hardware).fits


def remedies(job: Job, hardware: Hardware, fits: Fits = _generates, windows: bool = True) -> list[str]:
    """Changes that are each enough alone: the least of each kind. Training has no `windows`."""
    preset, change = job.preset, dataclasses.replace
    sixteen = hardware.dtype if hardware.dtype.itemsize == 2 else jaxcp.resolve_dtype("bf16")
    dtypes = [(f"--dtype {'fp16' if sixteen == np.float16 else 'bf16'}", change(job, dtype=sixteen), hardware)]
    flag = "--window" if windows and preset.overlap is not None else "--frames"
    shorter = range(job.frames - preset.time_stride, 1, -preset.time_stride)
    lengths = [(f"{flag} {n}", change(job, frames=n), hardware) for n in shorter[:: max(1, len(shorter) // 64)]]
    sides = [
        [max(1, side * k // 16 // preset.grid) * preset.grid for side in (job.height, job.width)] for k in range(16)
    ]
    areas = [(f"--height {h} --width {w}", change(job, height=h, width=w), hardware) for h, w in sides[:2:-1]]
    kinds = [dtypes * (job.dtype.itemsize > 2), lengths, areas, *_other_hardware(job, hardware)]
    return [found for kind in kinds if (found := next((text for text, *case in kind if fits(*case)), None))]  # type: ignore[arg-type]


def _other_hardware(job: Job, hardware: Hardware) -> Iterator[list[tuple[str, Job, Hardware]]]:
    """More devices, larger devices, and a larger host."""
    if hardware.platform == "cpu":
        return
    change, counts = dataclasses.replace, [hardware.count * 2**k for k in range(1, 7)]

    def per_host(count: int) -> int:
        return Hardware.named(f"{hardware.name}:{count}").per_host if hardware.card else min(count, 8)

    yield [(f"{n} of these devices", job, change(hardware, count=n, per_host=per_host(n))) for n in counts if n <= MOST]
    least = hardware.card.gib if hardware.card else 0
    larger = sorted((x.gib, name) for name, x in CARDS.items() if x.platform == hardware.platform and x.gib > least)
    cards = [change(Hardware.named(f"{name}:{hardware.count}"), host_memory=hardware.host_memory) for _, name in larger]
    yield [(str(card), job, card) for card in cards]
    any_host = change(hardware, host_memory=None)
    if hardware.host_memory is not None and (pinned := choose(job, any_host).host_bytes) > hardware.host_memory:
        yield [(f"a host with {in_gib(pinned)} of RAM to spare", job, any_host)]


def shortfall(
    what: str, needed: int, job: Job, hardware: Hardware, fits: Fits = _generates, also: tuple[str, ...] = ()
) -> str:
    """One line that says what is missing, and what would fit."""
    ways = [*also, *remedies(job, hardware, fits, windows=fits is _generates)]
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

    def fits(job: Job, hardware: Hardware) -> bool:  # the next run will again trust what seems to be free
        gained = 0 if hardware.name == plan.hardware.name else max(0, hardware.memory - plan.hardware.memory)
        return choose(job, hardware).peak <= less.memory + gained

    ways = ["--memory 0, which saves all that it can"] * (choose(plan.job, less).savings != plan.savings)
    ways += remedies(plan.job, plan.hardware, fits)
    return (
        f"out of memory, where about {in_gib(plan.peak)} on each device should have done; "
        f"stop other programs on the devices, or try {'; or '.join(ways) or 'a smaller model'}"
    )


def ran_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a device's or the host's refusal to allocate."""
    return isinstance(error, MemoryError) or any(text in str(error) for text in ("RESOURCE_EXHAUSTED", "Out of memory"))
