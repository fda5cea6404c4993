"""Video, image and array files. In memory, frames are float32 `[T, H, W, 3]` in [-1, 1]."""

from jaxcp_models.media.writers import check_output, save_video

__all__ = ["check_output", "save_video"]
