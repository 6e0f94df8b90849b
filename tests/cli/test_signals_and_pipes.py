import gc
import io
import os
import signal
import subprocess
import sys
import time

import pytest
from small_runs import ROLLOUT, train_small

from upswing.core.streams import SafeStream
from upswing.storage.checkpoint import Checkpoint
from upswing.training.signals import stop_signals, uninterrupted

TALKATIVE = """
import sys
from upswing.cli import comparing, main

def report(parser, words):
    for stream in (sys.stdout, sys.stderr):
        print("λ" * 100_000, file=stream)
    with open(sys.argv[-1], "w") as file:
        file.write(str(file.fileno()))

comparing.report = report
main.main()
"""


def wait_for_the_signal():
    for _ in range(1000):
        time.sleep(0.01)
    pytest.fail("The signal was lost.")


def hang_up_twice(update):
    if update.step == 2 * ROLLOUT:
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)


@pytest.fixture
def hang_up_handler():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_a_hang_up_saves_unless_under_nohup(tmp_path, hang_up_handler):
    hang_up_handler(lambda *_: pytest.fail("The run did not handle it."))
    with pytest.raises(SystemExit) as stop:
        train_small(out=tmp_path, callback=hang_up_twice)
    assert stop.value.code == 129
    assert Checkpoint.read(tmp_path / "checkpoint.safetensors").header["step"] == 2 * ROLLOUT
    hang_up_handler(signal.SIG_IGN)
    assert train_small(callback=hang_up_twice).outcome == "finished"


def test_ctrl_c_lets_an_import_finish_and_then_stops(tmp_path, monkeypatch):
    (tmp_path / "slow_to_load.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nWHOLE = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), stop_signals():
        __import__("slow_to_load")
        wait_for_the_signal()
    assert sys.modules.pop("slow_to_load").WHOLE


def test_ctrl_c_in_a_finaliser_is_not_lost(capsys):
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), stop_signals():
        Doomed()
        gc.collect(0)
        wait_for_the_signal()
    assert capsys.readouterr().err == ""


def test_ctrl_c_waits_for_a_save_and_is_not_taken_for_an_error():
    saved = []
    with pytest.raises(KeyboardInterrupt), stop_signals():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            saved.append(True)
        raise RuntimeError("initialisation failed")
    assert saved


@pytest.mark.parametrize("redirection", ["", ">&- 2>&-"])
def test_a_command_outlives_its_readers(redirection, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", TALKATIVE, "report", tmp_path / "done"]
    subprocess.run(words, stdout=writer, stderr=writer, check=True)
    os.close(writer)
    assert int((tmp_path / "done").read_text()) > 2


def test_progress_on_a_closed_pipe_does_not_fail_a_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        assert train_small(progress=True).outcome == "finished"


def test_what_an_encoding_lacks_is_spelled_out():
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    print("λ fell to −3 in 水", file=SafeStream(pipe), end="", flush=True)
    assert pipe.buffer.getvalue() == rb"lambda fell to -3 in \u6c34"
