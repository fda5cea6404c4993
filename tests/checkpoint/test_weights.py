"""`load_weights`: its threads, its memory, and the sizes and shapes that are promised for its result."""

import dataclasses
import gc
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import jaxcp
from jaxcp import InputError
from jaxcp.checkpoint import (
    KeyTable,
    Repo,
    Store,
    Stored,
    Tensor,
    abstract,
    copies,
    export_weights,
    extents,
    load_weights,
    loaded_bytes,
    loaded_shapes,
    orbax,
    read_lora,
    read_tensors,
    write_pth,
    write_safetensors,
    write_store,
)
from jaxcp.checkpoint.extents import Extent
from jaxcp.checkpoint.tensor import is_finite
from jaxcp.nn import Linear
from tests import loras, toy
from tests.support import compiles, mesh_of

TABLE = toy.ToyConfig().keys("original")
FORMATS = ["a.safetensors", "a.pth", "store"]


def model(dtype=np.float32):
    return abstract(lambda rngs: toy.Toy(32, dtype, rngs))


def written(path, arrays):
    if path.suffix:
        (write_pth if path.suffix == ".pth" else write_safetensors)(path, toy.lazy(arrays))
        return read_tensors(path)
    write_store(path, {"dit": Stored("toy", {}, toy.lazy(arrays))})
    return Store.open(Repo.open(path)).part("dit").tensors


@pytest.fixture
def small_blocks(monkeypatch):
    """The loader's blocks then do not divide the store's chunks."""
    monkeypatch.setattr("jaxcp.checkpoint.tensor._BLOCK_BYTES", 300)
    monkeypatch.setattr("jaxcp.checkpoint.copies._BLOCK_BYTES", 200)
    monkeypatch.setattr("jaxcp.checkpoint.copies._PREFETCH_BYTES", 5000)


def load_as_on_a_gpu(monkeypatch, host_bytes):
    monkeypatch.setattr("jaxcp.checkpoint.upload._HOST_BYTES", host_bytes)
    monkeypatch.setattr("jaxcp.checkpoint.upload._stays_in_host_memory", lambda array: False)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_every_format_loads_bit_for_bit_by_blocks(tmp_path, monkeypatch, small_blocks, name, stored):
    arrays = {key: value.astype(stored) for key, value in toy.arrays().items()}
    tensors = written(tmp_path / name, arrays)
    for on_gpu in False, True:
        if on_gpu:
            load_as_on_a_gpu(monkeypatch, 200)
        for dtype, shard in (np.float32, False), (ml_dtypes.bfloat16, False), (stored, True):
            with jax.set_mesh(mesh := mesh_of(3)):
                found = export_weights(load_weights(model(dtype), TABLE, tensors, mesh, shard=shard), TABLE)
                toy.assert_identical(found, toy.lazy({key: arrays[key].astype(x.dtype) for key, x in found.items()}))


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_located_to_within_a_zip_header(tmp_path, small_blocks, name):
    values = np.arange(37 * 11, dtype=np.float32).reshape(37, 11)
    tensor = written(tmp_path / name, {"first": -values, "w": values})["w"]
    for block in tensor.blocks():
        for rows in block, slice(block.start + 1, block.stop):
            file, offset, size = tensor.locate(rows)
            assert size == values[rows].nbytes
            assert 0 <= file.read_bytes().index(values[rows].tobytes()) - offset <= (128 if name == "a.pth" else 0)


def test_the_disk_reads_ahead_of_the_copies_by_a_bounded_amount(monkeypatch):
    located, ahead_of_caller = [], []
    group_was_read = threading.Semaphore(0)

    def prefetch(extents):
        located.extend(extents)
        group_was_read.release()

    def arrays():
        for index in range(40):
            extent = Extent("file", 10 * index, 10)
            yield np.array(index), [copies.Copy(lambda: None, 10, True, lambda extent=extent: extent)]

    monkeypatch.setattr(copies, "prefetch", prefetch)
    monkeypatch.setattr(copies, "_PREFETCH_BYTES", 20)
    for index in copies.fill_ahead(arrays(), 80):
        if index % 2 == 0:
            assert group_was_read.acquire(timeout=60)
        ahead_of_caller.append(len(located) - index)
    assert max(ahead_of_caller) <= 9
    assert sorted(located) == [Extent("file", offset, 10) for offset in range(0, 400, 10)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_load_prefetches_its_file(tmp_path, monkeypatch, name):
    arrays, prefetched, has_prefetched = toy.arrays(), [], threading.Event()
    tensors = written(tmp_path / name, arrays)

    def prefetch(located):
        extents.prefetch(located := list(located))
        prefetched.extend(located)
        has_prefetched.set()

    monkeypatch.setattr(copies, "prefetch", prefetch)
    monkeypatch.setattr(copies, "_check", lambda source, values: has_prefetched.wait(5))
    load_weights(model(), TABLE, tensors)
    assert tensors["blocks.1.out.weight"].locate(slice(0, len(arrays["blocks.1.out.weight"]))) in prefetched


def test_prefetching_touches_extents_of_several_files_and_nothing_between(tmp_path, monkeypatch):
    touched = []

    def map_bytes(file, offset, size, huge_pages):
        places = np.arange(offset, offset + size)
        return SimpleNamespace(take=lambda indices: touched.append((file.name, places[indices].tolist())))

    for path in (first := tmp_path / "a"), (second := tmp_path / "b"):
        path.touch()
    monkeypatch.setattr(extents, "map_bytes", map_bytes)
    extents.prefetch([Extent(second, 7, 1), Extent(first, 300_000, 2**17), Extent(first, 5, 9)])
    assert touched == [(first, [5, 300_000, 300_000 + 2**16]), (second, [7])]


@pytest.mark.parametrize("width", [1, 2, 5])
def test_a_key_of_another_size_than_its_parameter_is_refused(tmp_path, width):
    like = abstract(lambda rngs: Linear(3, 4, bias=False, dtype=np.float32, rngs=rngs))
    table = KeyTable.of(like).expanded(lambda key: [dataclasses.replace(key, shape=(4, width))])
    tensors = written(tmp_path / "a.safetensors", {"weight": np.ones((4, width), np.float32)})
    with pytest.raises(ValueError, match=rf"weight, of shape \(4, {width}\), in a place of shape \(4, 3\)"):
        load_weights(like, table, tensors)


def test_a_stores_chunks_are_read_without_tensorstore(tmp_path, monkeypatch, small_blocks):
    values = np.arange(37 * 11, dtype=np.float32).reshape(37, 11)
    tensor = written(tmp_path / "store", {"w": values})["w"]
    monkeypatch.setattr(orbax, "_array", None)
    for block in tensor.blocks():
        for rows in block, slice(block.start + 1, block.stop):
            out = np.empty_like(values[rows])
            tensor.read_into(rows, out)
            np.testing.assert_array_equal(out, values[rows])


def test_a_layer_under_two_names_is_read_once_and_fills_both():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.last = Linear(2, 3, dtype=np.float32, rngs=rngs)
            self.blocks = nnx.List([self.last])

    like = nnx.eval_shape(lambda: Tied(nnx.Rngs(0)))
    weight = np.arange(6, dtype=np.float32).reshape(3, 2)
    tensors = toy.lazy({"blocks.0.weight": weight, "blocks.0.bias": weight[:, 0]})
    loaded = load_weights(like, KeyTable.of(like), tensors)
    np.testing.assert_array_equal(loaded.last.weight[...], weight)
    np.testing.assert_array_equal(loaded.blocks[0].weight[...], weight)
    assert loaded.last.weight is not loaded.blocks[0].weight


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("values", [1, [], [3e38] * 99, [np.inf, -np.inf], [[1, 2], [3, np.nan]], -np.inf])
def test_the_check_for_finite_values_agrees_with_numpy(values, dtype):
    array = np.asarray(values, dtype)
    assert is_finite(array) == np.isfinite(array).all()


@pytest.mark.parametrize("name", FORMATS)
def test_bad_values_and_vanished_bytes_are_named_and_leave_no_thread(tmp_path, small_blocks, name):
    arrays, threads = toy.arrays(), set(threading.enumerate())
    arrays["blocks.0.out.weight"][-1, -1] = 1e6
    arrays["blocks.1.self_attn.q.weight"][2, 5] = -np.inf
    tensors = written(tmp_path / name, arrays)
    with pytest.raises(InputError, match=r"blocks\.0\.out\.weight has values too large for float16"):
        load_weights(model(np.float16), TABLE, tensors)
    with pytest.raises(InputError, match=r"blocks\.1\.self_attn\.q\.weight holds non-finite"):
        load_weights(model(), TABLE, tensors)
    for path in [tmp_path / name] if "." in name else (tmp_path / name).glob("dit/d/*"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"was moved or changed|is damaged"):
        load_weights(model(), TABLE, tensors)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("on_gpu", [False, True])
def test_host_memory_is_the_cpus_own_weights_or_a_few_layers(monkeypatch, on_gpu):
    layer, arguments = 2**18, toy.wide_stack(lambda rows: np.broadcast_to(np.float32(1), (256, 256))[rows])
    if on_gpu:
        load_as_on_a_gpu(monkeypatch, layer)
    with compiles() as names:
        load_weights(*arguments, mesh_of(2))
    assert on_gpu or not names
    tracemalloc.start()  # it sees NumPy's arrays, and not those that XLA allocates
    try:
        loaded = load_weights(*arguments, mesh_of(2))
        held, peak = tracemalloc.get_traced_memory()
        assert peak < (7 if on_gpu else 17) * layer
        if not on_gpu:
            assert (
                len({shard.data.unsafe_buffer_pointer() for shard in loaded.layers.weight[...].addressable_shards}) == 1
            )
            gc.disable()
            del loaded
            jaxcp.free_memory(mesh_of(2))
            assert held > 16 * layer > 16 * tracemalloc.get_traced_memory()[0]
    finally:
        gc.enable()
        tracemalloc.stop()


def test_two_threads_load_at_once_onto_their_own_meshes(tmp_path, capsys):
    both_started = threading.Barrier(2, timeout=60)

    def load(devices):
        arrays = toy.arrays(seed=devices)
        tensors = written(tmp_path / f"{devices}.safetensors", arrays)

        def read_when_both_have_started():
            both_started.wait()
            return arrays["patch.bias"]

        tensors["patch.bias"] = dataclasses.replace(Tensor.of(arrays["patch.bias"]), read=read_when_both_have_started)
        loaded = load_weights(model(), TABLE, tensors, mesh_of(devices), label=f"net {devices}")
        assert {x.sharding.mesh for x in jax.tree.leaves(loaded)} == {mesh_of(devices)}
        toy.assert_identical(export_weights(loaded, TABLE), toy.lazy(arrays))

    with jax.set_mesh(mesh_of(4)), ThreadPoolExecutor(2) as pool:
        list(pool.map(load, [2, 3]))
    lines = sorted(capsys.readouterr().err.splitlines())
    assert [line.split()[:2] for line in lines] == [["net", "2"], ["net", "3"]] and all("6/6" in x for x in lines)


SLOW_LOAD = """
import numpy, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
from jaxcp.checkpoint import copies, load_weights
from tests.toy import wide_stack

def read_slowly(rows):
    print(flush=True)
    time.sleep(0.2)
    return numpy.zeros(256)

copies._BLOCK_BYTES, copies._MOST_PENDING = 1, 8  # 4,096 blocks, which would take minutes
load = lambda: load_weights(*wide_stack(read_slowly), label="load")
try:
    if sys.argv[1] == "main":
        load()
    threading.Thread(target=load).start()
    time.sleep(600)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.slow
@pytest.mark.parametrize("thread", ["main", "background"])
def test_an_interrupt_ends_the_process_in_mid_load(thread):
    command = [sys.executable, "-c", SLOW_LOAD, thread]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        blocks, errors = process.communicate()
    assert process.returncode == 130 and "Traceback" not in errors
    assert len(blocks) < 1000


MODES = [
    (None, {}),
    (None, {"fp8": True}),
    (3, {}),
    (3, {"keep_quantised": True}),
    (3, {"shard": True}),
    (3, {"shard": True, "offload": True, "fp8": True}),
    (3, {"shard": True, "offload": True, "keep_quantised": True}),
    ("stage=3", {"staged": True, "fp8": True}),
    ("stage=3", {"staged": True, "keep_quantised": True}),
]


@pytest.mark.parametrize("with_lora", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("layout", "options"), MODES, ids=str)
def test_the_promised_shapes_and_bytes_are_those_that_are_loaded(tmp_path, layout, options, with_lora):
    arrays = {name: x.astype(ml_dtypes.float8_e4m3fn) if "attn" in name else x for name, x in toy.arrays().items()}
    tensors, mesh = written(tmp_path / "a.safetensors", arrays), layout and mesh_of(layout)
    lora = read_lora(loras.save(tmp_path / "lora", loras.make()[0]), [TABLE]) if with_lora else ()
    unread = {name: dataclasses.replace(x, read=None, read_rows=None, read_into=None) for name, x in tensors.items()}
    promised = loaded_shapes(model(), TABLE, unread, mesh, lora=lora, **options)
    loaded = load_weights(model(), TABLE, tensors, mesh, lora=lora, **options)
    assert jax.tree.structure(promised) == jax.tree.structure(loaded)
    for shape, array in zip(jax.tree.leaves(promised), jax.tree.leaves(loaded), strict=True):
        assert (shape.shape, shape.dtype) == (array.shape, array.dtype)
        assert mesh is None or shape.sharding.is_equivalent_to(array.sharding, array.ndim)
        assert mesh is None or shape.sharding.memory_kind == array.sharding.memory_kind
    if not with_lora and not options.get("shard"):
        sizes = {name: options.get(name, False) for name in ("fp8", "keep_quantised")}
        expected = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(loaded))
        assert loaded_bytes(model(), TABLE, unread, stages=3 if options.get("staged") else 1, **sizes) == expected
        assert sizes["keep_quantised"] or mesh or loaded_bytes(model(), **sizes) == expected
