"""Random checkpoints for the encoders' tests."""

import numpy as np

from jaxcp.checkpoint import Tensor


def random_tensors(config, layout):
    rng = np.random.default_rng(0)
    return {key.name: Tensor.of(rng.normal(0, 0.3, key.shape).astype(np.float32)) for key in config.keys(layout).keys}
