"""Time one contender on one job: `python -m benchmarks.jobs.worker CONTENDER JOB MODEL SCALE RESULT`."""

import importlib
import math
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.jobs.definitions import JOBS

MODULES = {
    "onnx_jax": "onnx_jax_tasks",
    "onnx2torch": "pytorch_tasks",
    "PEFT": "pytorch_tasks",
    "onnxruntime": "onnxruntime_tasks",
}


def measure_job(contender, job, model_path, scale):
    """Return the result, the time interval and the peak bytes of `job`. Imports and creating data are not timed."""
    run_task = getattr(importlib.import_module(f"benchmarks.jobs.{MODULES[contender]}"), job.task)
    batches = job.create_batches(scale)
    job = replace(job, epoch_count=max(math.ceil(job.epoch_count * scale), min(job.epoch_count, 2)))
    start = time.monotonic()
    result = np.asarray(run_task(model_path, batches, job))
    interval = start, time.monotonic()
    # Unlike getrusage, this does not count the parent's memory at the fork.
    peak_bytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return {"result": result, "interval": interval, "peak_bytes": peak_bytes}


if __name__ == "__main__":
    contender_name, job_name, path, scale_text, result_path = sys.argv[1:]
    np.savez(result_path, **measure_job(contender_name, JOBS[job_name], path, float(scale_text)))
