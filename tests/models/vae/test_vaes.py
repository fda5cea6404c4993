import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp_models.families.wan.vae import WanVAEConfig
from jaxcp_models.parts.part import abstract_model
from jaxcp_models.vae import decode_chunks, encode_chunks, stream
from tests.parity import assert_matches_golden
from tests.support import ORACLE, SHARDED, assert_close, mesh_of
from tests.vaes import LENGTHS, golden_case, golden_vae

WAYS, SPLITS = ("moments", "decode"), ("time", "height")


def matrix(cases, quick=(), slow=()):
    """Every case, of which a few are quick or slow, and the rest exhaustive."""
    cases = list(cases)
    assert {*quick, *slow} <= set(cases)
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(*case, marks=marks.get(case, pytest.mark.exhaustive)) for case in cases]


def load(family, devices=1):
    mesh = mesh_of(devices)
    return golden_vae(family)[0].load(mesh, np.float32), mesh


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def run(vae, x, way, split=None, chunk=None):
    return getattr(vae, way)(x, split, chunk)


def assert_matches(family, way, x, actual, expected, layout, split):
    name, call = f"{family}_vae.{way}_{x.shape[1]}", lambda vae: run(vae, x, way, split)
    assert_matches_golden(name, actual, expected, lambda layout: load(family, layout)[0], call, layout)


LAYOUTS = [(1, "height"), *itertools.product((2, 3, 7, 8), SPLITS)]


@pytest.mark.parametrize(
    ("family", "way", "devices", "split", "streamed"),
    matrix(
        (
            (family, way, *layout, streamed)
            for family, way, layout, streamed in itertools.product(LENGTHS, WAYS, LAYOUTS, (False, True))
        ),
        quick=[
            ("wan", "moments", 3, "time", False),
            ("wan", "decode", 7, "height", True),
            ("mochi", "moments", 2, "time", True),
            ("mochi", "decode", 3, "height", False),
            ("pyramid_flow", "moments", 7, "height", False),
            ("pyramid_flow", "decode", 8, "time", False),
            ("open_sora_plan", "decode", 3, "time", False),
        ],
        slow=[
            ("wan", "moments", 8, "height", True),
            ("wan", "decode", 3, "time", True),
            ("mochi", "moments", 7, "height", True),
            ("mochi", "decode", 2, "time", True),
            ("pyramid_flow", "moments", 3, "time", True),
            ("pyramid_flow", "decode", 2, "height", True),
            ("open_sora_plan", "moments", 3, "time", False),
        ],
    ),
)
def test_the_goldens_match(family, way, devices, split, streamed):
    vae, mesh = load(family, devices)
    x, expected = golden_case(family, way)
    if not streamed:
        with jax.set_mesh(mesh):
            actual = run(vae, x, way, split)
        return assert_matches(family, way, x, actual, expected, devices, split)
    chunks = list((decode_chunks if way == "decode" else encode_chunks)(vae, x[0], mesh, split, chunk=3))
    assert len(chunks) > 1
    expected = expected[0].clip(-1, 1) if way == "decode" else expected[0, ..., :4]
    assert_matches(family, way, x, np.concatenate(chunks), expected, devices, split)


@pytest.mark.parametrize(
    ("family", "way", "frames", "split"),
    matrix(
        (
            (family, way, n, split)
            for family in LENGTHS
            for way in WAYS
            for n in LENGTHS[family][:-1]
            for split in SPLITS
        ),
        quick=[("wan", "decode", 1, "time")],
        slow=[("wan", "moments", 1, "time"), ("mochi", "decode", 1, "time")],
    ),
)
def test_the_short_goldens_match_on_more_devices_than_frames(family, way, frames, split):
    vae, mesh = load(family, "ring=2,ulysses=4")
    x, expected = golden_case(family, way, frames)
    with jax.set_mesh(mesh):
        actual = run(vae, x, way, split)
    assert_matches(family, way, x, actual, expected, "ring=2,ulysses=4", split)


@functools.cache
def gradients(family, way, layout, split, chunk, dtype=np.float32):
    vae, mesh = load(family, layout)
    x, expected = golden_case(family, way)
    with jax.enable_x64(dtype == np.float64), jax.set_mesh(mesh):
        vae, x = jax.tree.map(lambda array: array.astype(dtype), (vae, x))
        grad = jax.grad(lambda vae, x: jnp.square(run(vae, x, way, split, chunk) - expected[:, ::-1]).mean(), (0, 1))
        return jax.device_get(jax.jit(grad)(vae, x))


@pytest.mark.parametrize(
    ("family", "way", "layout", "split", "chunk"),
    matrix(
        (
            (family, way, *rest)
            for family, way in itertools.product(LENGTHS, WAYS)
            for rest in [(3, "time", None), (7, "height", None), ("ring=2,ulysses=4", "time", 3), (2, "height", 2)]
        ),
        slow=[
            ("mochi", "decode", 2, "height", 2),
            ("wan", "decode", 7, "height", None),
            ("mochi", "moments", 3, "time", None),
            ("pyramid_flow", "moments", 7, "height", None),
        ],
    ),
)
def test_gradients_equal_one_devices(request, family, way, layout, split, chunk):
    def flat(grads):  # a bias ahead of a norm has a gradient of zero, so weights are compared as one vector
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(grads[0])]), grads[1]

    expected = flat(gradients(family, way, 1, None, None))
    assert all(np.abs(grad).max() > 0 for grad in expected)
    found = flat(gradients(family, way, layout, split, chunk))
    if (family, way) == ("wan", "decode"):
        # One ulp in the latents moves this narrow net's gradient by 6e-6 on one device, so float64 must meet the bound.
        precise = flat(gradients(family, way, layout, split, chunk, np.float64))
        assert_close(precise, flat(gradients(family, way, 1, None, None, np.float64)), SHARDED)
        assert_close(found, expected, 2 * SHARDED)  # so that the known miss cannot hide a larger one
        request.applymarker(pytest.mark.xfail(reason="float32 rounding reaches 1.6e-5", raises=AssertionError))
    assert_close(found, expected, SHARDED)


@pytest.mark.slow
def test_a_batch_split_over_data_goes_through_a_loop_of_chunks():
    vae, mesh = load("mochi", "data=2,ring=3")
    x, expected = golden_case("mochi", "moments")
    with jax.set_mesh(mesh):
        batch = jaxcp.split(np.concatenate([x, -x]), 0, over="data").array
        assert_close(np.asarray(run(vae, batch, "moments", "time", 3))[:1], expected, ORACLE)


def test_clips_of_any_length_share_two_programs_and_nothing_else():
    vae, mesh = load("wan", 7)
    latents, expected = golden_case("wan", "decode")

    def decode(latents):
        return np.concatenate(list(decode_chunks(vae, latents, mesh, "height", chunk=3)))

    stream.decode_next.clear_cache()
    longer = decode(np.concatenate([-latents[0]] * 10))
    assert longer.shape == (197, 16, 40, 3)
    assert_close(decode(latents[0]), expected[0].clip(-1, 1), ORACLE)
    assert stream.decode_next._cache_size() == 2


def test_frames_may_come_in_pieces_of_any_size():
    vae, mesh = load("wan")
    video, expected = golden_case("wan", "moments")

    def encode(pieces, **options):
        return np.concatenate(list(encode_chunks(vae, pieces, mesh, chunk=3, **options)))

    assert_close(encode(np.split(video[0], [2, 2, 3, 14])), expected[0, ..., :4], ORACLE)
    with pytest.raises(jaxcp.InputError, match="not 16; use 13 or 17"):
        encode([video[0, :16]])
    with pytest.raises(jaxcp.InputError, match="change shape"):
        encode([video[0, :1], video[0, 1:, :8]])
    with pytest.raises(jaxcp.InputError, match="more than the 1 frames"):
        encode([video[0]], length=1)
    with pytest.raises(jaxcp.InputError, match="uint8 pixels"):
        encode(video[0].astype(np.uint8))


def test_the_chunk_follows_the_memory_and_the_split_follows_the_shape(monkeypatch):
    def plan(gib, devices, frames, rows, columns):
        monkeypatch.setattr(stream, "free_memory", lambda mesh: int(gib * 2**30))
        return stream.plan(abstract_model(WanVAEConfig(), jnp.bfloat16), mesh_of(devices), frames, rows, columns)

    assert [plan(gib, 1, 41, 30, 52)[2] for gib in (0.1, 3, 5, 70, 79)] == [1, 2, 4, 8, 8]
    assert plan(79, 1, 21, 90, 160) == plan(79, 8, 21, 90, 160) == ("height", 1, 1)
    assert plan(79, 8, 1, 4, 4) == ("height", 1, 0)
    assert plan(79, 8, 201, 4, 4) == ("time", 64, 64)


def test_under_jit_a_longer_clip_makes_no_larger_program():
    vae = abstract_model(dataclasses.replace(WanVAEConfig(), blocks=1), jnp.bfloat16)
    clips = (jax.ShapeDtypeStruct((1, frames, 90, 160, 16), np.float32) for frames in (21, 201))
    short, long = (run.lower(vae, latents, "decode").as_text().count("\n") for latents in clips)
    assert short == long


@pytest.mark.parametrize(
    ("way", "shape", "options", "message"),
    [
        ("encode", (1, 16, 16, 16, 3), {}, r"4k\+1 frames, not 16; use 13 or 17"),
        ("encode", (1, 5, 20, 16, 3), {}, "multiples of 8, not 16x20"),
        ("encode", (1, 3, 5, 16, 16), {}, r"give \[b, T, H, W, 3\]"),
        ("decode", (1, 2, 2, 2, 16), {}, r"takes \[b, t, h, w, 4\]"),
        ("decode", (1, 2, 2, 2, 4), {"split": "width"}, "use time or height"),
        ("decode", (1, 2, 2, 2, 4), {"chunk": 0}, "use 1 or more"),
    ],
)
def test_bad_input_is_refused(way, shape, options, message):
    with pytest.raises(jaxcp.InputError, match=message):
        getattr(abstract_model(golden_vae("wan")[0].config), way)(np.zeros(shape, np.float32), **options)
