"""Time `fit` with and without logging, in alternating processes, and print a Markdown table."""

import os
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from benchmarks import rows
from benchmarks.turns import run_alternately, sum_overlap
from onnx_jax import fit, to_jax

CASES = {"mlp": (rows.mlp, (256,), 8000), "minilm": (rows.minilm, (4, 48), 64)}
"""The model, the input size and the number of timed steps."""
MODES = ("plain", "logging")
WARM_UP_STEPS = 4
TURN_SECONDS = 0.2


def time_steps(case, mode):
    """Return the interval of the timed steps. With logging, a callback gets the loss and one auxiliary value."""
    entry, size, step_count = CASES[case]
    feeds, start_times, records = entry.sample_inputs(*size), [], []

    def generate_batches():
        for index in range(WARM_UP_STEPS + step_count):
            if index == WARM_UP_STEPS:
                start_times.append(time.monotonic())
            yield feeds

    def compute_loss(fn, feeds):
        outputs = fn(**feeds)
        loss = jnp.square(outputs).mean()
        return (loss, {"mean": outputs.mean()}) if mode == "logging" else loss

    def record_step(step, loss, logs):
        records.append((step, loss, logs["mean"]))

    callback = record_step if mode == "logging" else None
    fit(to_jax(entry.get_path()), compute_loss, generate_batches(), callback=callback, progress=False)
    return start_times[0], time.monotonic()


def report_case(case):
    with tempfile.TemporaryDirectory() as directory:
        commands = {mode: [sys.executable, "-m", __spec__.name, case, mode, Path(directory, mode)] for mode in MODES}
        turns = run_alternately(commands, dict.fromkeys(MODES, TURN_SECONDS), os.environ)
        plain, logging = (sum_overlap(turns[mode], *np.loadtxt(commands[mode][-1])) for mode in MODES)
    entry, size, step_count = CASES[case]
    cells = [f"{1000 * seconds / step_count:.3g}" for seconds in (plain, logging)]
    print(f"| {rows.Row('', entry, size).name} | {' | '.join(cells)} | {logging / plain - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    if arguments := sys.argv[1:]:
        np.savetxt(arguments[2], time_steps(*arguments[:2]))
    else:
        print("| A step of `fit` | Plain, ms | With logging, ms | Change |\n| --- | --- | --- | --- |")
        for name in CASES:
            report_case(name)
