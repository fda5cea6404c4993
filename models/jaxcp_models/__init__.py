"""Video models on jaxcp, and the `jaxcp` command."""

from jaxcp_models.conversion import convert
from jaxcp_models.loading import load, load_vae
from jaxcp_models.pipeline import Pipeline
from jaxcp_models.video import save_video

__all__ = ["Pipeline", "convert", "load", "load_vae", "save_video"]
