"""`jaxcp plan`, and what `generate` and `train` decide by it."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.checkpoint import Repo
from jaxcp_models import catalog, cli
from jaxcp_models.planning.hardware import GIB, Hardware
from jaxcp_models.planning.plan import Job
from jaxcp_models.planning.training import choose_for_training
from jaxcp_models.training.settings import Settings

SMALL, LARGE = "--model Wan-AI/Wan2.1-T2V-1.3B", "--model wan2.1-t2v-14b"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(Repo, "open", None)  # nothing is fetched

    def report(flags):
        assert cli.run(["plan", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_memory_is_saved_only_as_far_as_needed(plan):
    roomy, two, one = (plan(f"{LARGE} --hardware {name}") for name in ("h100:8", "v5e:8", "rtx4090:1"))
    assert roomy["mesh"] == {"data": 2, "stage": 1, "ring": 1, "ulysses": 4}
    assert [x["savings"] for x in (roomy, two, one)] == [[], ["weights sharded"], ["blocks streamed from host memory"]]
    assert all(x["fits"] and x["peak_bytes_per_device"] <= x["usable_bytes_per_device"] for x in (roomy, two, one))
    assert roomy["estimated_seconds_per_step"] < one["estimated_seconds_per_step"]
    assert one["moved_bytes_per_step"]["host"] == one["pinned_bytes_per_host"] > 26 * GIB


def test_the_ring_crosses_hosts(plan):
    assert plan(f"{LARGE} --hardware h100:64")["mesh"] == {"data": 2, "stage": 1, "ring": 4, "ulysses": 8}


def test_each_remedy_fits(plan):
    report = plan(f"{LARGE} --hardware rtx4060")
    assert not report["fits"] and len(report["would_fit"]) >= 3
    for remedy in report["would_fit"]:
        hardware = remedy if ":" in remedy else f"rtx4060:{remedy.split()[0] if 'devices' in remedy else 1}"
        assert plan(f"{LARGE} --hardware {hardware} {remedy * remedy.startswith('--')}")["fits"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", catalog.PRESETS)
def test_every_model_in_the_catalog_has_a_plan(plan, name):
    assert plan(f"--preset {name} --hardware h100:8")["fits"]


def test_a_folder_is_planned_for_the_devices_at_hand(tiny, capsys):
    assert cli.run(["plan", f"--model={tiny()}", "--devices=6", "--frames=9", "--height=32", "--width=32"]) == 0
    rows = {line[:10].strip(): line[11:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["mesh"], rows["fits"], rows["time"]) == ("data=2,ulysses=3", "yes", "no estimate for this hardware")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SMALL} --hardware h1000:8", "use NAME:COUNT"),
        (f"{SMALL} --hardware t4:0", "use NAME:COUNT"),
        (f"{SMALL} --hardware t4:2 --mesh ring=4", "not 4 devices"),
        (f"{SMALL} --hardware t4:2 --mesh stage=2", "data, ring and ulysses"),
        (f"{SMALL} --hardware t4 --frames 16", "13 or 17"),
        (f"{SMALL} --hardware t4 --memory -1", "--memory"),
        ("--model someone/unknown --hardware t4", "--preset"),
    ],
)
def test_bad_input_gets_one_line(capsys, flags, message):
    assert cli.run(["plan", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_generate_refuses_what_cannot_fit_before_the_download(plan, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jaxcp, "free_memory", lambda mesh: 10 * GIB)
    flags = [*SMALL.split(), "--devices=1", "--dtype=bf16", "--frames=801"]
    assert cli.run(["generate", "a fox", "-o", str(tmp_path / "a.mp4"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "would fit: --frames" in line


def test_training_takes_as_many_passes_as_it_needs_or_says_what_would_fit():
    preset = catalog.named("wan2.1-t2v-1.3b")
    job, settings = Job(preset, 81, 480, 832, np.dtype(jnp.bfloat16)), Settings(batch=8).resolve(preset)
    assert choose_for_training(job, Hardware.named("h100:8"), settings).accumulate == 1
    assert choose_for_training(job, Hardware.named("h100:1"), settings).accumulate == 3
    with pytest.raises(jaxcp.InputError, match="--accumulate 8"):
        choose_for_training(job, Hardware.named("h100:1"), settings, fixed=True)
    with pytest.raises(jaxcp.InputError, match="--lora-rank 32"):
        choose_for_training(job, Hardware.named("rtx4090:1"), dataclasses.replace(settings, batch=1))
