"""Watching and steering a run, and keeping its work through signals, full disks and other runs."""

import io
import json
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxcp_models
from jaxcp import InputError
from jaxcp_models import catalog, cli, media
from jaxcp_models.families.wan.presets import T2V
from jaxcp_models.loading.checkpoints import open_checkpoint
from jaxcp_models.planning.hardware import Hardware
from jaxcp_models.planning.plan import Job
from jaxcp_models.planning.training import Step, TrainingPlan
from jaxcp_models.training import watch
from jaxcp_models.training.folder import RunFolder
from jaxcp_models.training.objective import learning_rate
from jaxcp_models.training.settings import Settings
from jaxcp_models.training.targets import layers_for
from tests import tiny as tiny_models
from tests.clips import curve, pixels, write_clips
from tests.compiled_training import compiled_lora_step_in_fp8
from tests.damage import damage
from tests.h100 import peak_bytes
from tests.loras import make, save
from tests.processes import under_limit
from tests.support import SHARDED, assert_close

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("runs") / "data")


@pytest.fixture
def train(data, tiny):
    def run(folder, options, model=None):
        arguments = ["train", str(data), "-o", str(folder), "--model", str(model or tiny()), "--devices=1", "--batch=2"]
        return cli.run([*arguments, *options.split()])

    return run


@pytest.fixture(scope="module")
def whole(data, tiny, tmp_path_factory):
    """An unbroken run of six steps."""
    run = tmp_path_factory.mktemp("whole")
    options = [f"--model={tiny()}", "--devices=1", "--batch=2", "--steps=6", "--save-every=2"]
    assert cli.run(["train", str(data), "-o", str(run), *options]) == 0
    return run


def weights_of(model, **options):
    return tiny_models.values(open_checkpoint(model, **options).parts["dit"].baked())


def after_step(monkeypatch, wanted, action):
    real = watch.Watch.log
    monkeypatch.setattr(watch.Watch, "log", lambda self, step, *a: (real(self, step, *a), step == wanted and action()))


@slow
def test_tensorboard_reads_curves_held_out_losses_and_samples_across_a_resume(train, data, tmp_path):
    run, held_out = tmp_path / "run", tmp_path / "held"
    held_out.mkdir()
    media.save_video(pixels(9, 7), held_out / "dog.npy")
    (held_out / "dog.txt").write_text("a fox")
    options = f"--lora-rank 2 --lr 0.01 --held-out {held_out} --held-out-every 2 --save-every 2 --sample-every 4"
    assert train(run, f"{options} --steps 4 --sample-prompt fox --sample-prompt cat") == 0
    first_losses = (run / "held_out.jsonl").read_text()
    shutil.rmtree(run / "checkpoints/000004")
    assert train(run, "--steps 4") == 0
    assert (run / "held_out.jsonl").read_text() == first_losses

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4]
    np.testing.assert_allclose([event.value for event in board.Scalars("loss")], curve(run)[:, 0], rtol=1e-6)
    losses = {event.step: event.value for event in board.Scalars("held_out_loss")}
    assert list(losses) == [0, 2, 4] and len(set(losses.values())) == 3
    for tag in "samples/1", "samples/2":
        assert [event.step for event in board.Images(tag)] == [0, 4]
        assert Image.open(io.BytesIO(board.Images(tag)[0].encoded_image_string)).n_frames == 9
    names = [f"00000{step}{end}" for step in (0, 4) for end in ("-2.mp4", ".mp4", ".safetensors")]
    assert sorted(path.name for path in (run / "samples").iterdir()) == names
    assert (run / "samples/000004.safetensors").read_bytes() == (
        run / "checkpoints/000004/lora.safetensors"
    ).read_bytes()


@exhaustive
def test_every_new_option_gives_one_curve_on_any_mesh_and_across_a_resume(tiny, tmp_path):
    data, held_out = write_clips(tmp_path / "data"), tmp_path / "held"
    media.save_video(pixels(90, 5), data / "long.mp4", fps=60)
    (data / "long.txt").write_text("snow")
    held_out.mkdir()
    for name in "still.png", "still.txt":
        shutil.copy(data / name, held_out)
    options = "--lora-rank 2 --lora-alpha 8 --lora-targets o,ffn.0 --lr-decay cosine --decay-steps 6 --warmup-steps 1"
    options += f" --fp8 --frames 9 --repeats fox.mp4=2 --trigger red --held-out {held_out}"
    options += " --held-out-every 3 --batch 2"

    def train(run, more):
        assert cli.run(["train", str(data), "-o", str(tmp_path / run), f"--model={tiny()}", *more.split()]) == 0
        return [json.loads(line)["loss"] for line in (tmp_path / run / "held_out.jsonl").read_text().splitlines()]

    expected = train("one", f"{options} --steps 6 --devices 1")
    train("many", f"{options} --steps 3 --devices 5")
    np.testing.assert_allclose(train("many", "--steps 6 --mesh data=2,ring=2"), expected, rtol=SHARDED)
    np.testing.assert_allclose(curve(tmp_path / "many"), curve(tmp_path / "one"), rtol=SHARDED)
    metrics = (tmp_path / "one/metrics.jsonl").read_text()
    assert "long.mp4@" in metrics and "still.png" not in metrics


@slow
def test_a_lora_goes_on_from_another_and_its_export_is_what_was_trained(train, tiny, tmp_path):
    start = save(tmp_path / "ink.safetensors", make(values=tiny_models.arrays(), layers=tiny_models.LAYERS)[0])
    options = f"--lora {start}:0.02 --lora-alpha 12 --lora-targets ffn.2 --trigger fox --lr 0.01 --held-out-every 1"
    held_out = write_clips(tmp_path / "held", frames=5)
    (held_out / "still.png").unlink()
    assert train(tmp_path / "a", f"{options} --held-out {held_out} --steps 1") == 0
    start.unlink()
    assert train(tmp_path / "a", "--steps 2") == 0
    jaxcp_models.convert(tmp_path / "a", out := tmp_path / "out.safetensors", to="original")
    with safe_open(out, "numpy") as file:
        assert (
            file.metadata().items()
            >= {"rank": "3", "alpha": "12", "trigger_word": "fox", "base_model": tiny().name}.items()
        )
    changed = {name.removeprefix("diffusion_model.").partition(".lora_")[0] for name in load_file(out)}
    assert changed >= {*tiny_models.LAYERS, "blocks.0.ffn.2", "blocks.1.ffn.2"} and "blocks.0.ffn.0" not in changed

    assert train(tmp_path / "b", f"--lora {out} --held-out {held_out} --steps 1") == 0
    last, first = ((tmp_path / run / "held_out.jsonl").read_text().splitlines()[i] for run, i in (("a", -1), ("b", 0)))
    with safe_open(tmp_path / "b/checkpoints/000001/lora.safetensors", "numpy") as file:
        assert file.metadata().items() >= {"rank": "6", "trigger_word": "fox", "started_from": out.name}.items()
    assert json.loads(first)["loss"] == pytest.approx(json.loads(last)["loss"], rel=1e-5)


def test_targets_are_named_as_in_either_layout():
    dit = tiny_models.DIT
    assert layers_for("q,k,v,o", dit) == layers_for("to_q, to_k,to_v,to_out.0", dit)
    assert layers_for("q,k,v,o", dit).unasked == []
    assert layers_for("self_attn.[qv]", dit) == (
        ["blocks.layers.self_attn.qkv"],
        ["blocks.0.self_attn.k", "blocks.1.self_attn.k"],
    )
    with pytest.raises(InputError, match="query names no dense layer"):
        layers_for("query", dit)


@pytest.mark.parametrize(
    ("decay", "expected"), [("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464])]
)
def test_the_rate_warms_up_and_decays(decay, expected):
    chosen = Settings.resolve({"lr": 1.0, "warmup_steps": 2, "steps": 6, "lr_decay": decay}, T2V)
    np.testing.assert_allclose(learning_rate(chosen, np.arange(6)), expected, atol=1e-4)
    with pytest.raises(InputError, match="add --decay-steps 9"):
        Settings.resolve(chosen.resumed_with({"steps": 9}), T2V)


@slow
def test_files_in_place_of_the_models_own_are_trained_with_and_stay_with_the_run(train, whole, tiny, tmp_path, capsys):
    dit = save(tmp_path / "dit.safetensors", tiny_models.arrays("dit_low", "experts"))
    vae = save(tmp_path / "vae.safetensors", tiny_models.values(tiny_models.random_part(tiny_models.VAE, "other")))
    text = save(tmp_path / "t5.safetensors", tiny_models.values(tiny_models.random_part(tiny_models.TEXT, "other")))
    run = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "weights.json"))
    cached = set((run / "cache").glob("*.safetensors"))
    assert train(run, f"--dit {dit} --vae {vae} --text-encoder {text} --steps 1") == 0
    assert len(set((run / "cache").glob("*.safetensors"))) == 2 * len(cached)  # nothing of other encoders' is reused
    assert train(run, "--steps 2") == 0 and len(set((run / "cache").glob("*.safetensors"))) == 2 * len(cached)
    parts = open_checkpoint(run).parts
    assert_close(weights_of(run), tiny_models.arrays("dit_low", "experts"), 0.01)
    assert [next(iter(parts[role].tensors.values())).file for role in ("vae", "text")] == [str(vae), str(text)]
    assert train(run, f"--vae {text}") == 2 and f"started with {vae}" in capsys.readouterr().err


@exhaustive
def test_the_cache_of_one_dtype_does_not_serve_another(train, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    assert train(run, "--steps 7 --dtype bf16") == 0
    assert len(list(run.glob("cache/*.safetensors"))) == 2 * len(list(whole.glob("cache/*.safetensors")))


@pytest.mark.h100
def test_a_14b_lora_over_fp8_weights_fits_a_24_gb_card_as_the_plan_says():
    preset, card = catalog.named("wan2.1-t2v-14b"), Hardware.named("rtx4090:1")
    plan = TrainingPlan(Job(preset, 33, 256, 448, np.dtype(jnp.bfloat16), fp8=True), card, Step(lora_rank=16), {})
    peak = peak_bytes(compiled_lora_step_in_fp8(plan))
    print(peak / 2**30, plan.peak / 2**30, card.memory / 2**30)
    assert peak < plan.peak <= card.memory


def test_the_plan_says_beforehand_what_training_needs(capsys):
    plan = "plan --model wan2.1-t2v-14b --hardware rtx4090 --frames 33 --height 256 --width 448 --lora-rank 16 --json"
    assert cli.run(plan.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert not report["fits"] and report["would_fit"][0] == "--fp8"
    assert cli.run([*plan.split(), "--fp8"]) == 0 and json.loads(capsys.readouterr().out)["fits"]


@slow
def test_a_run_keeps_the_weights_of_the_run_that_it_started_from(train, whole, tmp_path):
    first, second = shutil.copytree(whole, tmp_path / "a"), tmp_path / "b"
    assert train(second, "--lora-rank 2 --steps 1", first) == 0
    before = weights_of(second)
    assert train(first, "--steps 8 --keep 1") == 0
    assert_close(weights_of(second), before, 0)
    shutil.rmtree(first)
    assert train(second, "--steps 2", first) == 0
    unadapted = "text_embedding.0.weight"
    np.testing.assert_array_equal(weights_of(second)[unadapted], weights_of(whole)[unadapted])


@slow
@pytest.mark.parametrize(
    "name",
    [
        "run[1]/a\\b",
        *(pytest.param(x, marks=exhaustive) for x in ("a*?{b}:c #%20", "é\n'\"", "a.orbax-checkpoint-tmp")),
    ],
)
def test_any_path_is_a_valid_run(train, whole, tmp_path, name):
    run = tmp_path / name
    assert train(run, "--steps 2 --save-every 1 --keep 1") == 0 and train(run, "--steps 3") == 0
    np.testing.assert_array_equal(curve(run), curve(whole)[:3])
    assert weights_of(run) and [path.name for path in (run / "checkpoints").iterdir()] == ["000003"]


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, *(pytest.param(x, marks=exhaustive) for x in (signal.SIGINT, signal.SIGHUP))]
)
@slow
def test_a_signal_saves_the_step_before_any_sample(train, whole, tmp_path, monkeypatch, request, number):
    inherited = signal.signal(number, signal.default_int_handler)  # `nohup` or a background job may ignore it
    request.addfinalizer(lambda: signal.signal(number, inherited))
    monkeypatch.setattr(watch, "write_samples", mock.Mock(side_effect=InputError("none is wanted")))
    after_step(monkeypatch, 3, lambda: signal.raise_signal(number))
    assert train(tmp_path, "--steps 6 --sample-every 3") == 128 + number
    assert watch.write_samples.call_count == 1  # that of step 0
    assert "000003" in (tmp_path / "weights.json").read_text()
    assert train(tmp_path, "--sample-every 0") == 0
    np.testing.assert_array_equal(curve(tmp_path), curve(whole))


@slow
def test_a_signal_in_a_sample_saves_the_step(train, whole, tmp_path, monkeypatch):
    def write_samples(setup, dit, prompts, on_step):
        signal.raise_signal(signal.SIGTERM)
        on_step(1, 50, None)
        pytest.fail("the sample went on")

    monkeypatch.setattr(watch, "write_samples", write_samples)
    run = shutil.copytree(whole, tmp_path / "run")
    assert train(run, "--steps 9 --sample-every 7") == 128 + signal.SIGTERM
    assert "000007" in (run / "weights.json").read_text()


@slow
def test_deleting_the_cache_or_the_newest_checkpoint_costs_nothing_else(train, whole, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/000006")
    assert weights_of(run) and "checkpoints/000004/dit.safetensors is used" in capsys.readouterr().err
    after_step(monkeypatch, 5, lambda: shutil.rmtree(run / "cache"))
    assert train(run, "--steps 8") == 0 and "made again" in capsys.readouterr().err
    np.testing.assert_array_equal(curve(run)[:6], curve(whole))


@slow
def test_a_truncated_checkpoint_gets_one_line_and_prunes_nothing(train, whole, tmp_path, capfd):
    run = shutil.copytree(whole, tmp_path / "run")
    largest = max((run / "checkpoints/000006/state").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    assert train(run, "--steps 7 --keep 1") == 2
    printed = capfd.readouterr().err
    assert "Traceback" not in printed and printed.splitlines()[-1].endswith("000006 to resume from the one before")
    assert (run / "checkpoints/000004").exists()


@slow
def test_a_full_disk_gets_one_line_and_keeps_the_checkpoints(whole, data, tiny, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    status, printed = under_limit("RLIMIT_FSIZE", 30_000, "train", data, "-o", run, f"--model={tiny()}", "--steps=7")
    assert status == 1 and "File too large" in printed.splitlines()[-1], printed
    assert all(line.startswith(("jaxcp:", "load ", "train ")) for line in printed.splitlines()), printed
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["000004", "000006"]


ABANDONED_WRITE = """
import gc
from jaxcp_models.cli.train import _quieten_orbax

_quieten_orbax()
gc.disable()
exec("async def write(): pass", module := {})
cycle = [module["write"]()]
cycle.append(cycle)
del cycle
"""


@slow
def test_a_write_that_never_began_prints_nothing_at_exit():
    result = subprocess.run([sys.executable, "-c", ABANDONED_WRITE], capture_output=True, text=True, check=True)
    assert not result.stderr


@exhaustive
def test_a_large_batch_trains_with_few_open_files(data, tiny, tmp_path):
    options = "--batch=512", "--accumulate=64", "--steps=1"
    status, printed = under_limit("RLIMIT_NOFILE", 256, "train", data, "-o", tmp_path, f"--model={tiny()}", *options)
    assert status == 0, printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch 1000000000", "from 1 to 65536"),
        ("--fp8", "--lora-rank"),
        ("--lora-alpha 2", "--lora-rank"),
        ("--lr-decay steep", "cosine, linear or none"),
        ("--repeats many", "PATH=N"),
        ("--held-out-every 5", "without --held-out"),
        ("--lora absent.safetensors", "absent.safetensors"),
    ],
)
def test_bad_options_get_one_line(train, tmp_path, capsys, options, message):
    assert train(tmp_path / "run", options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


@pytest.mark.parametrize("count", [pytest.param(100, marks=slow), pytest.param(3000, marks=exhaustive)])
def test_damaged_run_files_give_a_run_or_one_line(whole, tmp_path, count):
    scratch, records = tmp_path / "damaged", shutil.ignore_patterns("state", "cache", "tensorboard", ".lock")

    @settings(max_examples=count)
    @given(st.integers(0, 2**32))
    def run(seed):
        shutil.rmtree(scratch, ignore_errors=True)
        damage(shutil.copytree(whole, scratch, ignore=records), seed)
        try:
            folder = RunFolder(scratch)
            with folder.held(latest := folder.latest()):
                Settings.resolve(latest.settings.resumed_with({}), T2V)
                assert jax.tree.leaves(open_checkpoint(scratch).parts["dit"].tensors)
        except InputError as error:
            assert "\n" not in str(error)

    run()
