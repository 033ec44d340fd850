"""The supervisor forks, so it runs in a process that has no threads."""

import subprocess
import sys

PROGRAM = """
import logging, os, pathlib, signal, sys, time
from twinlens.runtime.child import Message
from twinlens.runtime.supervisor import Child, Interrupted, Supervisor

logging.basicConfig(stream=sys.stdout, format="%(message)s")
runs = pathlib.Path(sys.argv[1])

def main(pipe):
    runs.write_text(done := runs.read_text() + ".")
    fate = sys.argv[2].split()[len(done) - 1]
    if fate == "fail":
        raise ValueError("no")
    pipe.send((Message.READY, {"name": "child"}))
    pipe.send((Message.ALIVE, None))
    time.sleep(0.2)
    if fate == "last":
        os.kill(os.getppid(), signal.SIGTERM)
    elif fate == "crash":
        os.abort()
    time.sleep(60)

runs.write_text("")
with Supervisor(1, 1, None) as supervisor:
    supervisor.start([Child("child", main)])
    try:
        supervisor.keep_alive()
    except Interrupted:
        pass
"""


def test_only_failures_to_start_are_spaced_out_and_a_silent_child_is_replaced(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "runs", "crash crash fail fail freeze last"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.splitlines() == [
        "child stopped (ended by SIGABRT); restarting it in 0.1 s",
        "child stopped (ended by SIGABRT); restarting it in 0.1 s",
        "child stopped (ValueError: no); restarting it in 0.2 s",
        "child stopped (ValueError: no); restarting it in 0.4 s",
        "child stopped (it stopped answering); restarting it in 0.1 s",
    ]
