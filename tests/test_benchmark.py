"""The benchmark's driver, with made-up figures in the place of its processes."""

import json
import subprocess

import pytest

from benchmarks import run


def test_a_shared_peer_is_timed_once_and_a_failure_spares_the_other_cases(tmp_path, monkeypatch):
    started = []

    def process(*args):
        if args == ("--side", "device"):
            return "Some GPU"
        name, _, side = args[:3]
        started.append((name, side))
        if (name, side) == ("wan_decode", "jaxcp"):
            raise subprocess.CalledProcessError(1, args)
        return {f"{side}_ms": 6 if side == "peer" else 2 if name.endswith("fp8") else 3}

    monkeypatch.setattr(run, "in_process", process)
    monkeypatch.setattr(run, "HERE", tmp_path)
    monkeypatch.setattr("sys.argv", ["run", "wan_decode", "wan_forward", "wan_forward_fp8"])
    with pytest.raises(SystemExit, match=r"wan_decode \(jaxcp\)"):
        run.main()
    results = json.loads((tmp_path / "results/some-gpu.json").read_text())
    assert {name: row["speedup"] for name, row in results.items()} == {"wan_forward": 2, "wan_forward_fp8": 3}
    assert [name for name, side in started if side == "peer"] == ["wan_decode", "wan_forward"]
