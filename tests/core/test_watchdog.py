import subprocess
import sys

from upswing.core.watchdog import CallStatus

STEPPING = """
import sys, time
from upswing.core import watchdog
watchdog.share_with_parent(int(sys.argv[1]))
call = watchdog.SimulatorCall("Plant", 600)
with call:
    print(flush=True)
    for _ in range(1_000_000):
        call.next_step(time.monotonic())
"""


def test_a_call_is_never_read_as_stalled_while_its_next_step_is_written():
    status, seen = CallStatus(), set()
    command = [sys.executable, "-c", STEPPING, str(status.descriptor)]
    with subprocess.Popen(command, pass_fds=[status.descriptor], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        while call := status.read():
            seen.add((call.name, call.patience, call.seconds < 600))
            if child.poll() is not None:
                break
    status.close()
    assert child.returncode == 0
    assert seen <= {("Plant", 600, True)}
