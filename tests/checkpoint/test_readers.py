"""safetensors and PyTorch files, against the libraries that define them."""

import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxcp import InputError
from jaxcp.checkpoint import Tensor, read_tensors, write_pth, write_safetensors

DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "uint8", "bool"]


def state(dtypes=DTYPES):
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).abs() * 4
    tensors = {name: values.to(getattr(torch, name), copy=True) for name in dtypes}
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}


def assert_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, want in expected.items():
        got = tensors[name].read()
        assert got.shape == tensors[name].shape == tuple(want.shape)
        assert f"torch.{got.dtype}" == f"torch.{tensors[name].dtype}" == str(want.dtype)
        np.testing.assert_array_equal(got.astype(np.float64), want.detach().double().numpy())


def test_safetensors_both_ways(tmp_path):
    safetensors.torch.save_file(state(), tmp_path / "named_wrongly.pth")
    tensors = read_tensors(tmp_path / "named_wrongly.pth")
    assert_same(tensors, state())
    write_safetensors(tmp_path / "ours", tensors, {"note": "kept"})
    assert_same(tensors, safetensors.torch.load_file(tmp_path / "ours"))
    assert safetensors.safe_open(tmp_path / "ours", "pt").metadata()["note"] == "kept"


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_with_views_and_parameters(tmp_path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    expected = torch.nn.Linear(2, 3).state_dict()
    expected |= state(DTYPES if zipped else DTYPES[:3])
    expected |= {"turned": base.T, "cut": base[1:, 2::2], "half": base.bfloat16().T, "param": torch.nn.Parameter(base)}
    torch.save({"state_dict": expected, "epoch": 3}, tmp_path / "a.bin", _use_new_zipfile_serialization=zipped)
    assert_same(read_tensors(tmp_path / "a.bin"), expected)


def test_pytorch_loads_our_pth_files(tmp_path):
    safetensors.torch.save_file(state(), tmp_path / "a")
    write_pth(tmp_path / "b.pth", tensors := read_tensors(tmp_path / "a"))
    for mmap in False, True:
        assert_same(tensors, torch.load(tmp_path / "b.pth", weights_only=True, mmap=mmap))
    assert_same(read_tensors(tmp_path / "b.pth"), state())
    assert read_tensors(tmp_path / "b.pth")["int64"].read().ctypes.data % 64 == 0


def test_shards_merge_and_twins_are_refused(tmp_path):
    for name in "ab":
        write_safetensors(tmp_path / name, {name: Tensor.of(np.ones(2))})
    assert list(read_tensors(tmp_path / "a", tmp_path / "b")) == ["a", "b"]
    with pytest.raises(InputError, match="both hold a"):
        read_tensors(tmp_path / "a", tmp_path / "a")


def header(**entry):
    text = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"Entry not found", "not a safetensors"),
        (header()[:-1], "cut off"),
        (header()[:20], "cut off"),
        (b"\xff" * 8 + b"{}", "header claims"),
        (header(shape=[2**40]), "does not fit"),
        (header(shape=[-2, -1]), "does not fit"),
        (header(data_offsets=[-8, 0]), "does not fit"),
        (header(shape=[2**40], data_offsets=[0, 2**42]), "cut off"),
        (header(dtype="F4"), "type F4"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "points outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=rf"^[^\n]*bad\.safetensors[^\n]*{cause}[^\n]*$"):
        read_tensors(tmp_path / "bad.safetensors")


def test_a_pickle_off_the_allow_list_is_refused_unrun(tmp_path):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"w": torch.ones(2), "extra": MakesFile()}, tmp_path / "zipped.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(MakesFile()))
    for name in ("zipped.pth", "plain.pth"):
        with pytest.raises(InputError, match=r"asks to run _?io\.open"):
            read_tensors(tmp_path / name)
    assert not (tmp_path / "made").exists()


def test_a_pytorch_file_that_is_cut_off_or_overreaches(tmp_path):
    torch.save({"w": torch.ones(100)}, tmp_path / "a.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:-200])
    with pytest.raises(InputError, match=r"cut\.pth is cut off"):
        read_tensors(tmp_path / "cut.pth")
    with zipfile.ZipFile(tmp_path / "a.pth") as whole, zipfile.ZipFile(tmp_path / "short.pth", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 40 if name.endswith("data/0") else None])
    with pytest.raises(InputError, match="shape of w reaches outside"):
        read_tensors(tmp_path / "short.pth")


@pytest.mark.parametrize("extra", [1, 2**8])
def test_a_zip_header_that_shifts_its_values_is_refused_when_they_are_read(tmp_path, extra):
    write_pth(tmp_path / "a.pth", {name: Tensor.of(np.arange(99.0)) for name in "ab"})
    with zipfile.ZipFile(tmp_path / "a.pth") as archive:
        place = archive.getinfo("archive/data/0").header_offset + 28  # of the padding's length
    content = bytearray((tmp_path / "a.pth").read_bytes())
    struct.pack_into("<H", content, place, struct.unpack_from("<H", content, place)[0] + extra)
    (tmp_path / "a.pth").write_bytes(content)
    tensors = read_tensors(tmp_path / "a.pth")
    np.testing.assert_array_equal(tensors["b"].read(), np.arange(99.0))
    with pytest.raises(InputError, match=r"a\.pth is damaged: an entry reaches outside"):
        tensors["a"].read()


def test_a_pytorch_file_that_was_zipped_again_in_another_order(tmp_path):
    values = torch.arange(60.0).reshape(6, 10)
    state = {"whole": values, "rows": values[2:5], "turned": values.T, "other": values.double()}
    torch.save(state, tmp_path / "a.pth")
    with zipfile.ZipFile(tmp_path / "a.pth") as first, zipfile.ZipFile(tmp_path / "b.pth", "w") as second:
        for name in reversed(first.namelist()):
            second.writestr(name, first.read(name))
    for name, tensor in read_tensors(tmp_path / "b.pth").items():
        np.testing.assert_array_equal(tensor.read(), state[name])
        np.testing.assert_array_equal(tensor.read_rows(slice(1, 3)), state[name][1:3])
        if name != "turned":
            tensor.read_into(slice(1, 3), out := np.empty((2, 10), tensor.dtype))
            np.testing.assert_array_equal(out, state[name][1:3])


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    write_safetensors(tmp_path / "a", {"w": Tensor.of(np.ones(9))})
    tensors = read_tensors(tmp_path / "a")
    (tmp_path / "a").write_bytes(b"short")
    with pytest.raises(InputError, match="changed after it was opened"):
        tensors["w"].read()
