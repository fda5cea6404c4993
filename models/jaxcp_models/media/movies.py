"""Decoding video files with FFmpeg, and doing to each frame what a player does before it shows it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

import jaxcp

_UNSPECIFIED = 2  # FFmpeg's number for a matrix that the file does not name
_HDR_CURVES = (16, 18)  # PQ and HLG
# Tags that are not UTF-8 must not stop a read. From PyAV 19 on they never do, and the argument is gone.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def scan(path: str | os.PathLike[str]) -> tuple[int, tuple[int, ...], float | None]:
    """The frame count, the size as shown and the frame rate. Headers are often wrong, so every frame is decoded."""
    with _open(path) as file:
        stream = _video_stream(file, path)
        frames = _decode(file, stream, path)
        if (first := next(frames, None)) is None:
            raise jaxcp.InputError(f"cannot read {path}: it holds no frames; export or download it again")
        count = 1 + sum(1 for _ in frames)
        if first.color_trc in _HDR_CURVES:
            jaxcp.note(f"{path} is HDR and is not tone-mapped, so it will look pale; export it as SDR to avoid that")
        rate = stream.average_rate or stream.guessed_rate
        return count, next(_show(iter([first]), stream)).shape[:2], float(rate) if rate else None


def pixels(path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
    """Each frame, upright and with square pixels, as RGB or RGBA of 8 or 16 bits."""
    with _open(path) as file:
        stream = _video_stream(file, path)
        yield from _show(_decode(file, stream, path), stream)


def _open(path: str | os.PathLike[str]) -> InputContainer:
    # FFmpeg takes a relative name with a colon in it for a URL.
    return av.open(str(Path(path).absolute()), "r", options={"protocol_whitelist": "file"}, **_ANY_TAGS)


def _video_stream(file: InputContainer, path: str | os.PathLike[str]) -> av.VideoStream:
    streams = [stream for stream in file.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams or file.format.name == "tty":  # FFmpeg offers to play a text file
        raise jaxcp.InputError(f"cannot read {path}: it holds no video; give a video or an image")
    return streams[0]


def _decode(file: InputContainer, stream: av.VideoStream, path: str | os.PathLike[str]) -> Iterator[av.VideoFrame]:
    """FFmpeg stops without a word where a file is cut off, and paints over damage. Both are errors here."""
    damaged = jaxcp.InputError(f"cannot read {path}: it is cut off or damaged; export or download it again")
    decoder: Any = stream.codec_context
    if {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1":
        # FFmpeg's own VP8 and VP9 decoders drop a WebM's alpha.
        decoder = av.CodecContext.create({"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(decoder.name, decoder.name), "r")
    end = 0.0
    for packet in file.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise damaged
                yield frame
            if packet.is_corrupt:
                raise damaged
    states_length = file.format.name.startswith(("mov", "matroska"))  # for other formats, FFmpeg may estimate it
    if states_length and (file.duration or 0) / av.time_base > end + max(2 / (stream.guessed_rate or 1), 0.1):
        raise damaged


def _show(frames: Iterator[av.VideoFrame], stream: av.VideoStream) -> Iterator[np.ndarray]:
    """The first frame sets the size and the orientation, as a stream may change its resolution midway."""
    first, reformatter = next(frames), VideoReformatter()
    width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    turned = abs(b) > abs(a)  # the matrix takes (x, y) to (ax + cy, bx + dy)
    down, right = (-1 if sign < 0 else 1 for sign in ((b, c) if turned else (d, a)))
    guess = Colorspace.ITU709 if first.width >= 1280 or first.height > 576 else Colorspace.ITU601
    for frame in itertools.chain([first], frames):
        components = frame.format.components
        alpha = frame.format.has_palette or any(component.is_alpha for component in components)
        rgb = reformatter.reformat(
            frame,
            width=width,
            height=first.height,
            format=("rgba64le" if alpha else "rgb48le") if components[0].bits > 8 else "rgba" if alpha else "rgb24",
            src_colorspace=guess if frame.colorspace == _UNSPECIFIED else None,
            src_color_range=frame.color_range,
            interpolation=_SCALING,
        ).to_ndarray()
        yield (rgb.swapaxes(0, 1) if turned else rgb)[::down, ::right]
