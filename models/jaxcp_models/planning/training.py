"""The memory of a training step, and the fewest passes over a batch that fit."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jaxcp
from jaxcp.parallel import auto_layout
from jaxcp_models.planning import advice
from jaxcp_models.planning.hardware import Hardware
from jaxcp_models.planning.plan import ERROR, Job, Plan

if TYPE_CHECKING:
    from jaxcp_models.training.settings import Settings

_BLOCKS = 2.5  # a block, its gradient before that is scattered, and what is on its way


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """`job` is the largest clip."""

    job: Job
    hardware: Hardware
    settings: "Settings"
    mesh: Mapping[str, int]
    accumulate: int

    @property
    def peak(self) -> int:
        """Per device: a share of the weights, their moments and their gradient, and one pass's activations."""
        config, sizes, settings = self.job.preset.dit, self.job.sizes, self.settings
        trained = sizes.lora_parameters * settings.lora_rank if settings.lora_rank else sizes.parameters
        copies = 4 + bool(settings.ema) + (self.accumulate > 1)
        state = (4 * copies * trained + sizes.weights * bool(settings.lora_rank)) / self.hardware.count
        one = Plan(self.job, self.hardware, self.mesh)
        samples = -(-settings.batch // (self.mesh.get("data", 1) * self.accumulate))
        # Each block keeps its input and its attention's output. The rest is one block's backward pass.
        arrays = 2 * config.layers + 14 + 5 * sizes.mlp_width / config.dim
        activations = samples * (arrays * one.token_bytes + 2 * sizes.context) + one.tokens * sizes.per_token
        return int(state + activations + _BLOCKS * sizes.stacked / config.layers)


def choose_for_training(
    job: Job, hardware: Hardware, settings: "Settings", mesh: Mapping[str, int] | None = None, fixed: bool = False
) -> TrainingPlan:
    """Raises `accumulate`, unless it is `fixed`, until the step fits. Refuses a step that cannot."""
    plan = _fewest_passes(job, hardware, settings, mesh, fixed)
    if plan.peak > hardware.memory:

        def fits(job: Job, hardware: Hardware, settings: "Settings" = settings, fixed: bool = fixed) -> bool:
            return _fewest_passes(job, hardware, settings, None, fixed).peak <= hardware.memory

        others = {
            f"--accumulate {settings.batch}": dataclasses.replace(settings, accumulate=settings.batch),
            "--lora-rank 32": dataclasses.replace(settings, lora_rank=32),
        }
        also = tuple(flag for flag, other in others.items() if other != settings and fits(job, hardware, other))
        if plan.peak > hardware.memory * (1 + ERROR):
            raise jaxcp.InputError(advice.shortfall("training", plan.peak, job, hardware, fits, also))
        jaxcp.note(advice.shortfall("going on, though training", plan.peak, job, hardware, fits, also))
    if plan.accumulate != settings.accumulate:
        jaxcp.note(f"to save memory: each batch in {plan.accumulate} passes")
    return plan


def _fewest_passes(
    job: Job, hardware: Hardware, settings: "Settings", mesh: Mapping[str, int] | None, fixed: bool
) -> TrainingPlan:
    plans = []
    for each in range(-(-settings.batch // settings.accumulate), 0, -1):
        layout = mesh or auto_layout(job.preset.dit.heads, each, hardware.count, hardware.per_host)
        passes = max(settings.accumulate, -(-settings.batch // each))
        plans.append(TrainingPlan(job, hardware, settings, layout, passes))
        if fixed or plans[-1].peak * (1 + ERROR) <= hardware.memory:
            return plans[-1]
    return min(plans, key=lambda plan: plan.peak)
