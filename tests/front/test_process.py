"""What only shows in a process of its own: imports, signals and the standard streams."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.front import models

HEAVY = {"tensorflow", "keras", "onnx", "onnxruntime", "distributed", "PIL", "sklearn"}
QUANTIZE = ["quantize", "model.tflite", "-o", "q.tflite", "--data", "data.npz", "--effort", "fast"]


def command(*arguments, before=""):
    return [sys.executable, "-c", f"{before}\nfrom quantkit.cli import main; main()", *arguments]


def imported_by(*arguments):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run(command(*arguments, before=report), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["quantize", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    modules = imported_by(*arguments)
    assert "quantkit.cli" in modules
    assert not modules & {*HEAVY, "numpy", "ai_edge_litert"}


def test_a_fast_run_from_tflite_imports_only_what_it_uses(folder):
    assert not imported_by(*QUANTIZE) & {*HEAVY, "scipy"}


def test_importing_changes_no_global_state():
    script = """
import logging, os, random, signal, sys, warnings
import numpy as np

def state():
    return (dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), np.geterr(),
            logging.root.handlers[:], logging.root.level, warnings.filters[:], sys.path[:],
            signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.excepthook)

before = state()
from quantkit import *
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_json_is_alone_on_standard_output(folder):
    chatter = """
import os, quantkit.api.quantization as module
rewrite = module.rewrite
def noisy(plan):
    print("from Python")
    os.write(1, b"from a native library")
    return rewrite(plan)
module.rewrite = noisy
"""
    done = subprocess.run(command(*QUANTIZE, "--json", before=chatter), capture_output=True)
    assert json.loads(done.stdout)["verdict"] == "good"
    assert b"from a native library" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these to a process.")
@pytest.mark.parametrize(
    ("name", "said"), [("SIGINT", "Error: Interrupted.\n"), ("SIGTERM", ""), ("SIGHUP", "")]
)
def test_a_signal_leaves_the_old_output_and_no_temporary_files(folder, name, said):
    number = getattr(signal, name)
    (folder / "q.tflite").write_bytes(b"earlier output")
    (folder / "tmp").mkdir()
    # The signal comes while the child processes run, with the new file on disk.
    stall = """
import signal, sys, time, quantkit.execution as runtime
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def wait(*arguments):
    print("stalled", file=sys.stderr, flush=True)
    time.sleep(60)
runtime.Program.latency_ms = wait
"""
    environment = os.environ | {"TMPDIR": str(folder / "tmp")}
    with subprocess.Popen(
        command(*QUANTIZE, before=stall), stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        assert "stalled\n" in process.stderr
        assert list((folder / "tmp").iterdir())
        process.send_signal(number)
        assert process.stderr.read() == said
    assert process.returncode == 128 + number
    assert (folder / "q.tflite").read_bytes() == b"earlier output"
    assert not list((folder / "tmp").iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP.")
def test_under_nohup_a_hangup_changes_nothing(folder):
    hang_up = """
import signal, quantkit.execution as runtime
signal.signal(signal.SIGHUP, signal.SIG_IGN)
runtime.Program.latency_ms = lambda *arguments: signal.raise_signal(signal.SIGHUP) or 1.0
"""
    subprocess.run(command(*QUANTIZE, before=hang_up), check=True, capture_output=True)
    assert (folder / "q.tflite").exists()


def test_a_terminal_gets_one_line_that_is_redrawn_and_cleared(folder):
    screen, device = pytest.importorskip("pty").openpty()
    arguments = ["calibrate", "model.tflite", "--data", "data.npz", "-o", "m.stats"]
    shown = b""
    with subprocess.Popen(command(*arguments), stderr=device, stdout=subprocess.DEVNULL):
        os.close(device)
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b" \rCalibrating 0/100" in shown
    assert shown.endswith(b" \r")
    assert b"\x1b" not in shown
    assert b"\n" not in shown


def test_a_name_that_the_output_cannot_encode_is_escaped(folder):
    models.write(models.classifier(), folder / "模型.tflite")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command("inspect", "模型.tflite"), capture_output=True, env=environment)
    assert rb"\u6a21\u578b.tflite" in done.stdout, done.stderr
