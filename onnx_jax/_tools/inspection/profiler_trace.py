"""Read a `jax.profiler` trace: the duration of each compiled kernel, and the operations that it contains."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from onnx_jax._tools.inspection.trace_messages import extract_programs, parse_computations

_CONTROL_FLOW_OPCODES = ("while", "conditional", "call")
_EXPENSIVE_OPCODES = ("dot", "convolution", "scatter", "sort", "custom-call")
_FREE_OPCODES = ("parameter", "constant", "broadcast", "bitcast", "reshape", "tuple", "get-tuple-element", "iota")


@dataclass(frozen=True)
class Kernel:
    program: str
    name: str
    seconds: float
    scopes: list[str]
    """The name stacks of the operations that share its time equally. A stack may be repeated."""


def record_kernels(work: Callable[[], object], marker: str) -> list[Kernel]:
    """Return the kernels that `work` runs. Only name stacks that contain `marker` are reported."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            work()
        trace = next(Path(directory).rglob("*.xplane.pb")).read_bytes()
    spans = list(_read_spans(trace))
    serialized_programs = extract_programs(trace)
    programs = {name: _Program(serialized_programs.get(name, b""), marker) for name in {span.program for span in spans}}
    seconds = _divide_wall_time(spans, lambda span: programs[span.program].is_container(span.kernel))
    return [
        Kernel(program, kernel, time, programs[program].find_scopes(kernel))
        for (program, kernel), time in seconds.items()
    ]


@dataclass(frozen=True, eq=False)
class _Span:
    program: str
    kernel: str
    start: float
    end: float


def _read_spans(trace: bytes) -> Iterator[_Span]:
    planes = jax.profiler.ProfileData.from_serialized_xspace(trace).planes
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from the bindings of `stats`
        events = [
            (event.name, event.start_ns, event.end_ns, dict(event.stats), plane.name.startswith("/device"))
            for plane in planes
            for line in plane.lines
            for event in line.events
            if not event.name.startswith("Threadpool")
        ]
    # A kernel that runs on several threads returns once it is launched, and another event marks its end.
    ends = {stats.get("_c"): start for name, start, _, stats, _ in events if name.startswith("end: ")}
    kernels = [(start, end, stats, is_device) for _, start, end, stats, is_device in events if "hlo_op" in stats]
    on_device = any(is_device for *_, is_device in kernels)
    for start, end, stats, is_device in kernels:
        if is_device == on_device:
            program = f"{stats.get('hlo_module')}({stats.get('program_id')})"
            yield _Span(program, stats["hlo_op"], start, max(end, ends.get(stats.get("_p", ()), end)))


def _divide_wall_time(spans: list[_Span], is_container: Callable[[_Span], bool]) -> dict[tuple[str, str], float]:
    """Divide each instant among the kernels that run in it, so that their seconds sum to the wall time."""
    edges = sorted(
        (
            (time, is_start, span)
            for span in spans
            if span.end > span.start
            for time, is_start in ((span.start, True), (span.end, False))
        ),
        key=lambda edge: edge[:2],
    )
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    running: dict[_Span, bool] = {}
    previous_time = 0.0
    for time, is_start, span in edges:
        # A loop's own time is the time in which no kernel of its body runs.
        active = [other for other, container in running.items() if not container] or list(running)[-1:]
        for other in active:
            seconds[other.program, other.kernel] += (time - previous_time) / len(active) / 1e9
        previous_time = time
        if is_start:
            running[span] = is_container(span)
        else:
            del running[span]
    return seconds


class _Program:
    """An HLO module after XLA's optimization passes."""

    def __init__(self, data: bytes, marker: str) -> None:
        computations = parse_computations(data)
        self._marker = marker
        self._bodies = {computation.id: computation.instructions for computation in computations}
        self._by_name = {
            instruction.name: instruction for computation in computations for instruction in computation.instructions
        }
        self._neighbors: dict[str, list[Any]] = defaultdict(list)
        for computation in computations:
            by_id = {instruction.id: instruction for instruction in computation.instructions}
            for instruction in computation.instructions:
                for operand in (by_id[operand_id] for operand_id in instruction.operands if operand_id in by_id):
                    self._neighbors[instruction.name].append(operand)
                    self._neighbors[operand.name].insert(0, instruction)

    def is_container(self, kernel: str) -> bool:
        return kernel in self._by_name and self._by_name[kernel].opcode in _CONTROL_FLOW_OPCODES

    def find_scopes(self, kernel: str) -> list[str]:
        """Return the name stacks of `kernel`. A copy or transpose that XLA added uses the nearest operation's."""
        if kernel not in self._by_name:
            return []
        instruction = self._by_name[kernel]
        if any(inner.metadata.op_name for inner in self._walk_costly_instructions(instruction)):
            return self._get_own_scopes(instruction)
        queue, seen = [instruction], {kernel}
        for current in queue:
            if scopes := self._get_own_scopes(current):
                return scopes
            unvisited = [other for other in self._neighbors[current.name] if other.name not in seen]
            seen.update(other.name for other in unvisited)
            queue += unvisited
        return []

    def _get_own_scopes(self, instruction: Any) -> list[str]:
        named = [
            inner for inner in self._walk_costly_instructions(instruction) if self._marker in inner.metadata.op_name
        ]
        selected = [inner for inner in named if inner.opcode in _EXPENSIVE_OPCODES] or named or [instruction]
        return [inner.metadata.op_name for inner in selected if self._marker in inner.metadata.op_name]

    def _walk_costly_instructions(self, instruction: Any) -> Iterator[Any]:
        """Yield the instructions in the kernel `instruction` that take time."""
        if instruction.opcode == "fusion":
            for inner in (child for call in instruction.calls for child in self._bodies[call]):
                yield from self._walk_costly_instructions(inner)
        elif instruction.opcode not in _FREE_OPCODES:
            yield instruction
