"""The benchmark's driver, with made-up figures from a stand-in for its workers."""

import json
import subprocess
import sys

import psutil
import pytest

from benchmarks import run
from tests.support import ROOT

WORKER = """
import json, sys, time
side, name = (*sys.argv[1:], "")[:2]
if side == "device":
    sys.exit(print('"Some GPU"'))
print("ready", flush=True)
if sys.stdin.readline():
    print(name, side, file=open("started", "a"), flush=True)
    if name == FAILING:
        sys.exit(1)
    if name == "wan_train_step":
        time.sleep(600)
    print(json.dumps({f"{side}_ms": 6 if side == "peer" else 2 if name.endswith("fp8") else 3}))
"""


@pytest.fixture
def drive(tmp_path, monkeypatch):
    def drive(*args, failing=None):
        (folder := tmp_path / "benchmarks").mkdir()
        (folder / "__init__.py").touch()
        (folder / "worker.py").write_text(WORKER.replace("FAILING", repr(failing)))
        monkeypatch.setattr(run, "HERE", folder)
        monkeypatch.setattr("sys.argv", ["run", *args])
        before = psutil.Process().children()
        with pytest.raises(SystemExit) as stop:
            run.main()
        assert psutil.Process().children() == before
        path = folder / "results/some-gpu.json"
        speedups = {name: row["speedup"] for name, row in json.loads(path.read_text()).items()} if path.exists() else {}
        return str(stop.value), speedups, (tmp_path / "started").read_text().splitlines()

    return drive


def test_a_shared_peer_is_timed_once_and_a_failure_spares_the_other_cases(drive):
    error, speedups, started = drive("wan_decode", "wan_forward", "wan_forward_fp8", failing="wan_decode")
    assert error.startswith("wan_decode (peer) failed")
    assert speedups == {"wan_forward": 2, "wan_forward_fp8": 3}
    assert started == ["wan_decode peer", "wan_forward peer", "wan_forward jaxcp", "wan_forward_fp8 jaxcp"]


def test_a_shared_peer_that_fails_fails_both_cases(drive):
    error, speedups, _ = drive("wan_forward", "wan_forward_fp8", "wan_decode", failing="wan_forward")
    assert [line.split()[0] for line in error.splitlines()] == ["wan_forward", "wan_forward_fp8"]
    assert speedups == {"wan_decode": 2}


def test_when_time_is_up_the_finished_cases_are_kept_and_the_rest_are_named(drive, monkeypatch):
    result = run.Worker.result
    monkeypatch.setattr(
        run.Worker, "result", lambda self, left: result(self, left * ("wan_train_step" not in self.args))
    )
    error, speedups, _ = drive("wan_forward", "wan_train_step", "wan_decode")
    assert error.endswith("python -m benchmarks.run wan_train_step wan_decode")
    assert speedups == {"wan_forward": 2}


@pytest.mark.slow
def test_importing_the_cases_leaves_the_device_alone():
    imports = "".join(f"import benchmarks.cases.{name}; " for name in run.CASES)
    check = "import jax._src.xla_bridge as bridge; assert not bridge.backends_are_initialized()"
    subprocess.run([sys.executable, "-c", imports + check], cwd=ROOT, check=True)
