"""The loop that takes jobs from the queue, without a server or a model."""

import signal

import pytest

from jaxcp_models.serving import jobs as jobs_module
from jaxcp_models.serving.jobs import Jobs, Record
from jaxcp_models.serving.worker import work
from jaxcp_models.signals import Stopped


def test_a_stop_while_a_job_is_being_started_does_not_count_against_it(tmp_path, monkeypatch):
    write, jobs = jobs_module._write, Jobs(tmp_path, most_queued=2, most_bytes=2**20)

    def write_then_stop(path, text):
        write(path, text)
        if "in_progress" in text:
            raise Stopped(signal.SIGTERM)

    with jobs.held("weights"):
        for _ in range(2):
            jobs.add(Record(model="demo", weights="weights", options={"prompt": ""}, size="8x8", seconds="1"), None)
        monkeypatch.setattr(jobs_module, "_write", write_then_stop)
        with pytest.raises(Stopped):
            work(None, jobs)
    records = [Record.model_validate_json((job.folder / "job.json").read_bytes()) for job in jobs.all()]
    assert [(record.status, record.starts) for record in records] == [("queued", 0)] * 2
