"""Run processes alternately, in turns of seconds, so that a machine whose speed drifts slows them all alike."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time


def run_alternately(commands, turn_seconds, environment):
    """Run `commands`, a dict by name, one at a time. Return the intervals of each one's turns, in monotonic time."""
    turns, running = {name: [] for name in commands}, dict.fromkeys(commands)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        while running:
            for name, process in list(running.items()):
                start = time.monotonic()
                if process is None:
                    process = running[name] = subprocess.Popen(commands[name], env=environment, stdout=log, stderr=log)
                    stack.callback(process.kill)
                process.send_signal(signal.SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(turn_seconds[name])
                process.send_signal(signal.SIGSTOP)
                turns[name].append((start, time.monotonic()))
                if process.returncode:
                    log.seek(0)
                    sys.exit(f"{name} failed:\n{log.read()}")
                if process.returncode == 0:
                    del running[name]
    return turns


def sum_overlap(turns, start, end):
    """Return the seconds between `start` and `end` that lie within `turns`."""
    return sum(max(min(turn_end, end) - max(turn_start, start), 0) for turn_start, turn_end in turns)
