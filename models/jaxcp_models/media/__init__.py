"""Video, image and array files. In memory, frames are float32 `[T, H, W, 3]` in [-1, 1]."""

from jaxcp_models.media.readers import Video, read_array, read_image, read_video
from jaxcp_models.media.resizing import cover, resize
from jaxcp_models.media.writers import check_output, save_video

__all__ = ["Video", "check_output", "cover", "read_array", "read_image", "read_video", "resize", "save_video"]
