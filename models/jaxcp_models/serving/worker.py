"""Making the jobs' videos, one at a time. Every host takes part, and the first says what to do."""

import base64
import collections
import contextlib
import traceback
from collections.abc import Iterator, Mapping
from typing import NoReturn

import jax
import numpy as np

from jaxcp import InputError, note, notes_held
from jaxcp.aliases import Json, JsonObject
from jaxcp.parallel import from_every_host, process_count
from jaxcp_models import media
from jaxcp_models.generation.pipeline import Pipeline
from jaxcp_models.generation.video import Frames, VideoStream
from jaxcp_models.media.growing import GrowingMovie
from jaxcp_models.serving.fields import open_upload
from jaxcp_models.serving.jobs import LIVE, PICTURE, VIDEO, Job, Jobs
from jaxcp_models.signals import Stopped

_IDLE_SECONDS = 1  # the other hosts hear from the first this often, so that no collective times out
_MOST_SHAPES = 24  # whose programs stay in memory. After that, each comes from the cache on disk again.
_SHAPE = ("frames", "height", "width", "window", "overlap", "block", "causal", "arrays")
_WARM_STEPS = 4  # enough to reach a second expert


class _Abandoned(Exception):
    """The job was deleted, or its video cannot be written."""


def warm_up(pipe: Pipeline, size: Mapping[str, int]) -> None:
    """Load the networks and compile their programs, by making a video of this size in a few steps."""
    preset = pipe.preset
    blank = np.zeros((size["height"], size["width"], 3), np.uint8)
    options: JsonObject = {**size, **dict.fromkeys(preset.conditioner.required, blank)}
    if not preset.distillation:
        options["steps"] = min(preset.steps, _WARM_STEPS)
    collections.deque(pipe.stream("", **options), maxlen=0)


def work(pipe: Pipeline, jobs: Jobs | None) -> NoReturn:
    """Make each job's video. Only the first host has `jobs`."""
    shapes: set[str] = set()
    while True:
        try:
            job = jobs.start_next(_IDLE_SECONDS) if jobs else None
            _Turn(pipe, jobs, job, shapes).take()
        except Stopped:
            if jobs:
                jobs.put_back()
            raise
        if len(shapes) > _MOST_SHAPES:
            jax.clear_caches()
            shapes.clear()


class _Turn:
    """One job, or one idle second. The other hosts are told what the first is to make, and have no `job`."""

    def __init__(self, pipe: Pipeline, jobs: Jobs | None, job: Job | None, shapes: set[str]) -> None:
        self._pipe, self._jobs, self._job, self._shapes = pipe, jobs, job, shapes
        self._is_abandoned = False

    def take(self) -> None:
        """Make the video, and record how that ended."""
        order = from_every_host(self._order())[0]
        if order is None:
            return
        error = None
        try:
            with notes_held():  # which hides the progress bars
                self._make(order)
        except Exception as failure:
            is_on_every_host = isinstance(failure, InputError | _Abandoned) or self._is_abandoned
            if process_count() > 1 and not is_on_every_host:  # they would fall out of step; a restart resumes the queue
                raise
            error = _describe(failure)
        if self._jobs and self._job:
            self._jobs.finish(self._job, error)
            ending = f"failed: {error['message']}" if error else "completed"
            note(f"{self._job.record.id} {'deleted' if self._job.is_deleted else ending}")

    def _order(self) -> JsonObject | None:
        if self._job is None:
            return None
        picture = self._job.folder / PICTURE
        encoded = base64.b64encode(picture.read_bytes()).decode() if picture.exists() else None
        return {**self._job.record.options, "image": encoded}

    def _make(self, order: Mapping[str, Json]) -> None:
        image = None if order["image"] is None else open_upload(base64.b64decode(str(order["image"])))
        options: JsonObject = {**order, "image": image}
        with contextlib.closing(self._pipe.stream(**options, callback=self._on_step)) as stream:
            self._shapes.add(repr([stream.metadata.get(name) for name in _SHAPE]))
            try:
                if self._jobs and self._job:
                    self._save(stream, self._jobs, self._job)
                    return
            except (OSError, InputError, _Abandoned):
                self._is_abandoned = True
                if process_count() > 1:  # the others go on until the next step, at which all stop together
                    with contextlib.suppress(_Abandoned):
                        collections.deque(stream, maxlen=0)
                raise
            collections.deque(stream, maxlen=0)

    def _on_step(self, step: int, steps: int, _: object) -> None:
        if self._job:
            self._job.progress = 99 * step // steps
        if any(from_every_host(self._is_abandoned or bool(self._job and self._job.is_deleted))):
            raise _Abandoned

    def _save(self, stream: VideoStream, jobs: Jobs, job: Job) -> None:
        comes_in_parts = stream.maker is not None and stream.maker.journal is not None

        def check_room() -> None:
            if not jobs.has_room_for(job):
                raise InputError("the video outgrew the server's share of the disk; ask for a shorter one")

        def watched(film: GrowingMovie) -> Iterator[Frames]:
            for chunk in stream:
                if job.is_deleted:
                    raise _Abandoned
                if comes_in_parts:
                    film.add(chunk)
                    check_room()
                yield chunk

        with contextlib.closing(GrowingMovie(job.folder / LIVE, stream.fps)) as film:
            media.save_video(watched(film), job.folder / VIDEO, fps=stream.fps, metadata=stream.metadata)
        (job.folder / LIVE).unlink(missing_ok=True)
        check_room()


def _describe(failure: Exception) -> dict[str, str]:
    """Return a job's error as the API gives it. A bug of ours goes to the log."""
    if isinstance(failure, InputError | _Abandoned):
        return {"code": "generation_failed", "message": str(failure)}
    if isinstance(failure, OSError):
        return {"code": "server_error", "message": f"the video cannot be written: {failure.strerror}"}
    traceback.print_exception(failure)
    return {"code": "server_error", "message": "the server failed; see its log"}
