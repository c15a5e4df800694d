"""Time whole jobs against the best peer, with loading and compiling, and print a Markdown table."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.jobs.definitions import JOBS
from benchmarks.jobs.worker import MODULES
from benchmarks.turns import run_alternately, sum_overlap

ONNX_JAX = "onnx_jax"
COLUMNS = ["Job", "onnx_jax, s", "Peer, s", "Speed-up", "Peak MB, onnx_jax / peer", "Relative difference"]
TOLERANCE = 2e-3
"""For the embeddings or the losses of all steps, relative to the largest one. Training accumulates rounding errors."""
TURN_SECONDS = 1
TARGET_SPEEDUP = 2
"""A peer's turn is this many times as long, so that at this speed-up both span the same period."""


def fetch_model(contender, job):
    """Return the local path of the model that `contender` loads, so that no download is timed."""
    if contender != "PEFT":
        return job.entry.get_path()
    from huggingface_hub import hf_hub_download

    hf_hub_download("distilbert/distilgpt2", "config.json")
    return Path(hf_hub_download("distilbert/distilgpt2", "model.safetensors")).parent


def run_in_turns(job_name, contenders, scale):
    """Run a job in a new process for each contender, with no persistent cache. Return their measurements."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with tempfile.TemporaryDirectory() as directory:
        commands = {
            contender: [
                *(sys.executable, "-m", "benchmarks.jobs.worker", contender, job_name),
                *(fetch_model(contender, JOBS[job_name]), str(scale), Path(directory, f"{contender}.npz")),
            ]
            for contender in contenders
        }
        turn_seconds = {name: TURN_SECONDS * (1 if name == ONNX_JAX else TARGET_SPEEDUP) for name in contenders}
        turns = run_alternately(commands, turn_seconds, environment)
        results = {contender: dict(np.load(command[-1])) for contender, command in commands.items()}
    for contender, result in results.items():
        result["seconds"] = sum_overlap(turns[contender], *result["interval"])
        print(f"  {job_name}, {contender}: {result['seconds']:.1f} s", file=sys.stderr, flush=True)
    return results


def measure_contenders(job_name, contenders, scale, repeat_count):
    """Return the measurements of each contender's median run."""
    runs = [run_in_turns(job_name, contenders, scale) for _ in range(repeat_count)]
    return {
        contender: sorted((run[contender] for run in runs), key=lambda run: run["seconds"])[repeat_count // 2]
        for contender in contenders
    }


def report_job(job_name, measurements):
    """Print the row of a job. Return its speed-up and the relative difference of the results, if both have run."""
    peer_name = JOBS[job_name].peer
    own, peer = measurements.get(ONNX_JAX), measurements.get(peer_name)
    comparison, speedup_cell, difference_cell = None, "", ""
    if own and peer:
        difference = np.abs(own["result"] - peer["result"]).max() / np.abs(peer["result"]).max()
        comparison = peer["seconds"] / own["seconds"], difference
        speedup_cell, difference_cell = f"{comparison[0]:.2f}", f"{difference:.0e}"
    cells = [
        job_name,
        f"{own['seconds']:.1f}" if own else "",
        f"{peer['seconds']:.1f} {peer_name}" if peer else "",
        speedup_cell,
        " / ".join(f"{run['peak_bytes'] / 1e6:.0f}" if run else "-" for run in (own, peer)),
        difference_cell,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return comparison


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=MODULES, default=list(MODULES), help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of batches and epochs")
    parser.add_argument("--repeats", type=int, default=1, help="the runs of each contender; the median is reported")
    options = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|")
    comparisons = {}
    for job_name in options.jobs:
        contenders = [name for name in (ONNX_JAX, JOBS[job_name].peer) if name in options.contenders]
        if comparison := report_job(job_name, measure_contenders(job_name, contenders, options.scale, options.repeats)):
            comparisons[job_name] = comparison
    if speedups := [speedup for speedup, _ in comparisons.values()]:
        print(f"\nSpeed-up: geometric mean {statistics.geometric_mean(speedups):.2f}, worst {min(speedups):.2f}")
    if mismatches := [name for name, (_, difference) in comparisons.items() if not difference <= TOLERANCE]:
        sys.exit(f"The results differ from the peer's by more than {TOLERANCE} in: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
