"""What a step moves, and a rough guess at how long it takes."""

import math

import numpy as np

from jaxcp_models.planning.plan import Plan

_FAST, _FALLBACK = 0.5, 0.2  # the share of a device's peak rate that a step reaches, by its attention kernel
_FLOAT32 = 1 / 8  # of the 16-bit rate
_NETWORK = 25  # GB/s from a GPU to another host


def bytes_moved(plan: Plan) -> dict[str, int]:
    """What each device receives in one step, by where it comes from."""
    config, devices = plan.job.preset.dit, plan.hardware.count
    ring, ulysses = plan.mesh.get("ring", 1), plan.mesh.get("ulysses", 1)
    padding = -(-config.heads // ulysses) * ulysses / config.heads
    tokens = config.layers * plan.branches * plan.token_bytes * padding
    weights = plan.passes * plan.stacked_bytes * (plan.weights != "whole")
    return {
        "all_to_all": int(4 * tokens * (ulysses - 1) / ulysses),  # q, k, v and the result
        "ring": int(2 * tokens * (ring - 1)),
        "weights": weights * (devices - 1) // devices,
        "host": weights // devices * (plan.weights == "offloaded"),
    }


def step_seconds(plan: Plan) -> float | None:
    """Arithmetic at a share of the maker's rate, and the transfers that it cannot hide. None on unknown hardware."""
    job, config, hardware = plan.job, plan.job.preset.dit, plan.hardware
    if (card := hardware.card) is None:
        return None
    per_token = 2 * config.dim * (4 * config.dim + config.ffn_dim + min(job.sizes.mlp_width, 2 * config.ffn_dim))
    flops = config.layers * plan.branches * plan.tokens * (per_token + 4 * job.tokens * config.dim)
    share = _FAST if hardware.has_fast_attention(job.dtype) else _FALLBACK
    arithmetic = flops / (card.tflops * 1e12 * share * (_FLOAT32 if np.dtype(job.dtype).itemsize == 4 else 1))

    def rate(*axes: str) -> float:
        crosses = hardware.platform == "gpu" and math.prod(plan.mesh.get(axis, 1) for axis in axes) > hardware.per_host
        return 1e9 * (min(card.link, _NETWORK) if crosses else card.link)

    moved = bytes_moved(plan)
    hidden = moved["ring"] / rate("ring", "ulysses") + moved["weights"] / rate(*plan.mesh)
    return max(arithmetic, hidden, moved["host"] / (1e9 * card.host_link)) + moved["all_to_all"] / rate("ulysses")
