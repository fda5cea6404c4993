"""Flow-matching training on any mesh, for any model that maps split patches to velocities."""

from jaxcp.training.batch import Batch, Sample, to_sequence
from jaxcp.training.flow import Flow, Inputs
from jaxcp.training.lora import add_lora, lora_changes
from jaxcp.training.state import TrainState
from jaxcp.training.trainer import Trainer

__all__ = ["Batch", "Flow", "Inputs", "Sample", "TrainState", "Trainer", "add_lora", "lora_changes", "to_sequence"]
