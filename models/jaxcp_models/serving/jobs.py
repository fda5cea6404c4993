"""The folder of jobs. A job is accepted by one rename and finished by another, so a kill loses none."""

import contextlib
import dataclasses
import json
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Literal

import filelock
import pydantic

from jaxcp import InputError, atomic_path, check_writable, note
from jaxcp.aliases import JsonObject

VERSION = 1
VIDEO, LIVE, PICTURE = "video.mp4", "live.mp4", "input_reference"  # in a job's own folder

_MARKER, _RECORD, _LOCK = "jobs.json", "job.json", ".lock"
_ID = re.compile(r"video_[0-9a-f]{32}")
_LEAST_BYTES = 2**16  # that a job counts as, which bounds their number too
_MOST_STARTS = 3  # a job that the server has died in so often may be what kills it


class Full(Exception):
    """The queue or the disk has no room for another job."""


class Record(pydantic.BaseModel):
    """A job as its file holds it."""

    id: str = ""  # ids sort in the order in which their jobs came
    model: str
    weights: str  # the pipeline's fingerprint
    options: dict[str, pydantic.JsonValue]  # of the call, with its prompt
    size: str
    seconds: str
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    created_at: int = 0
    completed_at: int | None = None
    error: dict[str, str] | None = None
    starts: int = 0


@dataclasses.dataclass
class Job:
    """A job's record, and what only the running server knows of it."""

    record: Record
    folder: Path
    bytes: int = 0
    progress: int = 0
    is_deleted: bool = False
    ended: Future[None] = dataclasses.field(default_factory=Future)

    @property
    def is_finished(self) -> bool:
        """Whether it has its video, or has failed."""
        return self.record.status in ("completed", "failed")

    def describe(self) -> JsonObject:
        """Return the job as the API gives it."""
        record, prompt = self.record, self.record.options["prompt"]
        return record.model_dump(exclude={"weights", "options", "starts"}) | {
            "object": "video",
            "progress": 100 if record.status == "completed" else self.progress,
            "prompt": prompt[0] if isinstance(prompt, list) else prompt,
            "expires_at": None,
            "remixed_from_video_id": None,
        }


class Jobs:
    """The queue and the finished jobs, for any thread. When the disk's share is full, the oldest finished ones go."""

    def __init__(self, path: Path, most_queued: int, most_bytes: int) -> None:
        self._path, self._most_queued, self._most_bytes = path, most_queued, most_bytes
        self._jobs: dict[str, Job] = {}  # oldest first
        self._changed = threading.Condition()
        if (path / _MARKER).exists():
            _check_version(path / _MARKER)
        elif path.is_file() or (path.is_dir() and any(not x.name.startswith(".") for x in path.iterdir())):
            raise InputError(f"{path} exists and is not a folder of jobs; give a new or empty folder with -o")
        check_writable(next(x for x in (path / _MARKER, path, *path.parents) if x.absolute().parent.exists()))

    @contextlib.contextmanager
    def held(self, weights: str) -> Iterator[None]:
        """Keep other servers out, and take up the jobs of the one before. They must be for these `weights`."""
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._path / _LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise InputError(f"another jaxcp is serving from {self._path}; stop it, or give another -o") from None
        with lock:
            _write(self._path / _MARKER, json.dumps({"version": VERSION}))
            for folder in sorted(self._path.iterdir()):
                self._take_up(folder)
            if others := [job for job in self._unfinished() if job.record.weights != weights]:
                raise InputError(
                    f"{self._path} has {len(others)} unfinished jobs for other weights, of {others[0].record.model}; "
                    "serve those with the same options, or give another -o"
                )
            yield

    def all(self) -> list[Job]:
        """List the jobs, oldest first."""
        with self._changed:
            return list(self._jobs.values())

    def get(self, job_id: str) -> Job | None:
        """Find a job by its id."""
        return self._jobs.get(job_id)

    def add(self, record: Record, picture: bytes | None) -> Job:
        """Put a job in the queue. Raises `Full` if there is no room."""
        with self._changed:
            if len(self._unfinished()) >= self._most_queued:
                raise Full(f"the queue is full, with {self._most_queued} jobs; try again later")
            size = max(len(picture or b"") + len(record.model_dump_json()), _LEAST_BYTES)
            if not self._make_room(size):
                raise Full("unfinished jobs fill the server's share of the disk; try again later")
            newest = next(reversed(self._jobs), "video_" + "0" * 32)
            stamp = max(time.time_ns(), int(newest[6:22], 16) + 1)  # even if the clock has been set back
            record.id, record.created_at = f"video_{stamp:016x}{secrets.token_hex(8)}", int(time.time())
            job = Job(record, self._path / record.id, size)
            with atomic_path(job.folder) as draft:
                draft.mkdir()
                (draft / _RECORD).write_text(record.model_dump_json(), "utf-8")
                if picture is not None:
                    (draft / PICTURE).write_bytes(picture)
            self._jobs[record.id] = job
            self._changed.notify()
            return job

    def start_next(self, timeout: float) -> Job | None:
        """Wait for the oldest job in the queue, and mark it as started."""
        with self._changed:
            if not self._changed.wait_for(self._unfinished, timeout):
                return None
            job = self._unfinished()[0]
            # One assignment, since a signal may stop the server between any two statements.
            job.record = job.record.model_copy(update={"status": "in_progress", "starts": job.record.starts + 1})
            self._save(job)
            return job

    def put_back(self) -> None:
        """Return the running job to the queue, as the server is asked to stop."""
        with self._changed:
            for job in self._jobs.values():
                if job.record.status == "in_progress":
                    job.record.status = "queued"
                    job.record.starts -= 1
                    self._save(job)

    def has_room_for(self, job: Job) -> bool:
        """Say whether a running job's files could fit. No finished job is removed for one that may yet fail."""
        size = _size_of(job.folder)
        with self._changed:
            return size + sum(other.bytes for other in self._unfinished() if other is not job) <= self._most_bytes

    def finish(self, job: Job, error: dict[str, str] | None = None) -> None:
        """Record a job's end, and remove all of its files but its video."""
        with self._changed:
            for name in (LIVE, PICTURE, VIDEO) if error else (LIVE,):
                (job.folder / name).unlink(missing_ok=True)
            job.record.error, job.record.completed_at = error, int(time.time())
            job.record.status = "failed" if error else "completed"
            if job.is_deleted:
                shutil.rmtree(job.folder, ignore_errors=True)
                return
            if self._save(job):  # until then, a restart would make the video again, and need the picture
                (job.folder / PICTURE).unlink(missing_ok=True)
            job.bytes = _size_of(job.folder)
            job.ended.set_result(None)
            self._make_room(0)

    def delete(self, job: Job) -> None:
        """Forget a job. A running one stops at its next step, and its files go then."""
        with self._changed:
            if self._jobs.pop(job.record.id, None) is None:
                return
            job.is_deleted = True
            (job.folder / _RECORD).unlink(missing_ok=True)
            if job.record.status != "in_progress":
                shutil.rmtree(job.folder, ignore_errors=True)
            if not job.ended.done():
                job.ended.set_result(None)

    def _unfinished(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.is_finished]

    def _make_room(self, size: int) -> bool:
        """Remove the oldest finished jobs until `size` more bytes fit. If that cannot be enough, remove none."""
        if size + sum(job.bytes for job in self._unfinished()) > self._most_bytes:
            return False
        excess = size + sum(job.bytes for job in self._jobs.values()) - self._most_bytes
        for job in list(self._jobs.values()) if excess > 0 else []:
            if job.is_finished and excess > 0:
                note(f"removing {job.record.id}, to stay within --disk")
                self.delete(job)
                excess -= job.bytes
        return True

    def _save(self, job: Job) -> bool:
        """Write a job's record. A full disk must not stop the queue."""
        try:
            if not job.is_deleted:
                _write(job.folder / _RECORD, job.record.model_dump_json())
        except (OSError, InputError) as error:
            note(f"cannot record the state of {job.record.id}: {error}")
            return False
        return True

    def _take_up(self, folder: Path) -> None:
        """Read a job that an earlier server left, and clear away what that was in the middle of."""
        is_job = bool(_ID.fullmatch(folder.name))
        if folder.name.startswith(".jaxcp-partial-") or (is_job and not (folder / _RECORD).exists()):
            shutil.rmtree(folder, ignore_errors=True)
            return
        if not is_job:
            return
        try:
            record = Record.model_validate_json((folder / _RECORD).read_bytes())
        except (OSError, pydantic.ValidationError):
            record = None
        if record is None or record.id != folder.name or "prompt" not in record.options:
            note(f"{folder / _RECORD} is damaged, so that job is passed over")
            return
        for draft in folder.glob(".jaxcp-partial-*"):
            shutil.rmtree(draft, ignore_errors=True)
        (folder / LIVE).unlink(missing_ok=True)
        job = self._jobs[record.id] = Job(record, folder, _size_of(folder))
        if job.is_finished:
            job.ended.set_result(None)
        elif record.starts >= _MOST_STARTS:
            self.finish(job, {"code": "server_error", "message": f"the server died in this job {record.starts} times"})
        else:
            record.status = "queued"


def _check_version(marker: Path) -> None:
    try:
        version = json.loads(marker.read_bytes())["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{marker} is damaged; put it back, or give another folder with -o") from error
    if version != VERSION:
        raise InputError(f"{marker.parent} holds jobs of version {version}, not {VERSION}; use the jaxcp that wrote it")


def _size_of(folder: Path) -> int:
    size = 0
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # its job has just been deleted
            size += file.stat().st_size
    return max(size, _LEAST_BYTES)


def _write(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, "utf-8")
