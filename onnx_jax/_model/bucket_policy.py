"""Choose the bucket for each call, so that the time for compiling plus the time for padding stays small.

A call runs in the cheapest compiled bucket that holds it. Each call also credits the buckets that would have been
cheaper with the difference. One is compiled once its credit pays for that or, if the number of remaining calls is
known, once they are expected to pay for it. All times are estimates, never measurements, so the same sequence of calls
always gets the same buckets.
"""

import bisect
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_MAX_CANDIDATE_COUNT = 24
_MIN_SAMPLE_COUNT = 6
"""The number of calls from which the credit of a bucket is extrapolated to the remaining calls."""
_PRIOR_CALL_COUNT = 6
"""The extrapolation assumes this many more calls with no credit, since the best of many candidates was lucky too."""
_HEADROOM_DEVIATIONS = 1.0
"""The spare capacity of a new packed bucket, in standard deviations of the number of tokens in a batch."""
_PACKING_PREFERENCE = 1.5
"""A new packed bucket may cost this many times as much as a padded one, since more later calls will fit into it."""
_TYPICAL_LENGTH = 128
"""New packed buckets accept sequences of this length, where that costs little."""
_MAX_FREE_MASK_SIZE = 2**20
"""The number of elements up to which a dense attention mask costs next to nothing."""


class Bucket(NamedTuple):
    """The shapes of one compiled program."""

    kind: Literal["original", "padded", "packed"]
    """The original graph takes only its own length, and a smaller batch if rows are independent."""
    batch_size: int
    length: int
    row_count: int = 0
    """The number of rows of packed tokens."""
    row_length: int = 0


class RowAssignment(NamedTuple):
    row_count: int
    starts: list[int]
    """For each sequence, the flat index of its first token in the packed layout."""


@dataclass
class Demand:
    """The sizes of one call."""

    batch_size: int
    length: int
    token_counts: Sequence[int] = ()
    """For each sequence, the number of tokens that must be computed. Empty if the call is not to be packed."""
    remaining_call_count: float | None = None
    """The number of later calls: infinity if that is unknown, and None if this call may be the only one."""
    _assignments: dict[int, RowAssignment] = field(default_factory=dict)

    def assign_rows(self, row_length: int) -> RowAssignment:
        """Pack the sequences into few rows of `row_length` tokens, by the best-fit-decreasing heuristic."""
        if row_length not in self._assignments:
            counts = self.token_counts
            starts, free_spaces = [0] * len(counts), list[tuple[int, int]]()
            for sequence in sorted(filter(counts.__getitem__, range(len(counts))), key=counts.__getitem__)[::-1]:
                index = bisect.bisect_left(free_spaces, (counts[sequence], 0))
                space, row = free_spaces.pop(index) if index < len(free_spaces) else (row_length, len(free_spaces))
                starts[sequence] = (row + 1) * row_length - space
                bisect.insort(free_spaces, (space - counts[sequence], row))
            self._assignments[row_length] = RowAssignment(len(free_spaces), starts)
        return self._assignments[row_length]

    def fits_into(self, bucket: Bucket) -> bool:
        if self.batch_size > bucket.batch_size:
            return False
        if bucket.kind != "packed":
            return self.length <= bucket.length if bucket.kind == "padded" else self.length == bucket.length
        if self.length > bucket.length or not 0 < max(self.token_counts, default=0) <= bucket.row_length:
            return False
        return self.assign_rows(bucket.row_length).row_count <= bucket.row_count

    def create_exact_bucket(self) -> Bucket:
        return Bucket("original", self.batch_size, self.length)


def round_to_power_of_two(size: float) -> int:
    return 1 << (math.ceil(size) - 1).bit_length()


def round_to_ladder(size: float) -> int:
    """Round `size` up to one of 1, 2, ..., 8, 10, 12, 14, 16, 20, 24 and so on."""
    step = max(round_to_power_of_two(size) // 8, 1)
    return math.ceil(size / step) * step


def get_dense_shape(batch_size: int, length: int) -> tuple[int, int]:
    """Return the dense layout of a packed bucket. It is generous, since it holds little more than ids and masks."""
    batch_size = round_to_power_of_two(max(batch_size, 8))
    free_length = round_to_power_of_two(math.isqrt(_MAX_FREE_MASK_SIZE // batch_size) + 1) // 2
    return batch_size, max(round_to_power_of_two(length), min(free_length, _TYPICAL_LENGTH))


def _list_row_lengths(shortest: int, factor: float) -> Iterator[int]:
    row_length = round_to_ladder(max(shortest, 8))
    limit = factor * row_length
    while row_length <= limit:
        yield row_length
        row_length = round_to_ladder(row_length + 1)


@dataclass
class BucketPolicy:
    """The buckets of one graph, and the credit of those that are not compiled."""

    compiled: dict[Bucket, None] = field(default_factory=dict)
    max_batch_size: int = 0
    _credits: dict[Bucket, float] = field(default_factory=dict)
    _credited_call_count: int = 0

    def record_bucket(self, bucket: Bucket, demand: Demand) -> Bucket:
        """Record that `demand` runs in `bucket`, and return the latter."""
        if bucket not in self.compiled:
            self.compiled[bucket] = None
            self._credits, self._credited_call_count = {}, 0
        self.max_batch_size = max(self.max_batch_size, demand.batch_size)
        return bucket

    def select_bucket(
        self,
        demand: Demand,
        dense_kind: Literal["original", "padded"],
        shares_original: bool,
        estimate_seconds: Callable[[Bucket], float],
        compile_seconds: float,
    ) -> Bucket:
        """Return the bucket in which `demand` runs.

        Args:
            dense_kind: The kind of the new buckets that are not packed.
            shares_original: Whether the original graph may run with more rows than `demand` has.
        """

        def is_usable(bucket: Bucket) -> bool:
            is_proved = bucket.kind != "original" or shares_original or bucket.batch_size == demand.batch_size
            return is_proved and demand.fits_into(bucket)

        current = min(filter(is_usable, self.compiled), key=estimate_seconds, default=None)
        if current is None:
            bucket = self._propose_bucket(demand, dense_kind, estimate_seconds, compile_seconds)
            return self.record_bucket(bucket, demand)
        tight_buckets = [
            demand.create_exact_bucket(),
            self._round_tightly(demand, dense_kind),
            *_list_tight_packings(demand, estimate_seconds),
        ]
        self._credits = dict.fromkeys(tight_buckets, 0.0) | self._credits
        candidates, current_seconds = list(filter(is_usable, self._credits)), estimate_seconds(current)
        for bucket in candidates:
            self._credits[bucket] += max(current_seconds - estimate_seconds(bucket), 0)
        best = max(candidates, key=self._credits.__getitem__)
        self._credited_call_count += 1
        is_paid = self._credits[best] * self._get_extrapolation_factor(demand) >= compile_seconds
        self._credits = dict(sorted(self._credits.items(), key=lambda item: -item[1])[:_MAX_CANDIDATE_COUNT])
        return self.record_bucket(best if is_paid else current, demand)

    def _get_extrapolation_factor(self, demand: Demand) -> float:
        """Return the expected ratio of a bucket's future savings to its credit."""
        if demand.remaining_call_count is None or math.isinf(demand.remaining_call_count):
            return 1
        ratio = demand.remaining_call_count / (self._credited_call_count + _PRIOR_CALL_COUNT)
        return ratio if self._credited_call_count >= _MIN_SAMPLE_COUNT else min(ratio, 1)

    def _propose_bucket(
        self,
        demand: Demand,
        dense_kind: Literal["original", "padded"],
        estimate_seconds: Callable[[Bucket], float],
        compile_seconds: float,
    ) -> Bucket:
        """Return a new bucket for a `demand` that fits into none. A lone first call is never slower than unpadded."""
        dense = demand.create_exact_bucket()
        preference = _PACKING_PREFERENCE if self.compiled or demand.remaining_call_count else 1
        if self.compiled:
            dense = self._propose_dense(demand, dense_kind, estimate_seconds, compile_seconds)
        packed = min(self._propose_packed(demand), key=estimate_seconds, default=dense)
        return packed if estimate_seconds(packed) < preference * estimate_seconds(dense) else dense

    def _round_tightly(self, demand: Demand, kind: Literal["original", "padded"]) -> Bucket:
        is_full = demand.batch_size == self.max_batch_size
        batch_size = demand.batch_size if is_full else round_to_ladder(demand.batch_size)
        return Bucket(kind, batch_size, round_to_ladder(demand.length) if kind == "padded" else demand.length)

    def _propose_dense(
        self,
        demand: Demand,
        kind: Literal["original", "padded"],
        estimate_seconds: Callable[[Bucket], float],
        compile_seconds: float,
    ) -> Bucket:
        """Return a bucket that later calls are likely to fit, unless its padding is costly compared to compiling."""
        tight = self._round_tightly(demand, kind)
        is_record = demand.batch_size > self.max_batch_size
        batch_size = round_to_power_of_two(demand.batch_size) if is_record else self.max_batch_size
        length = round_to_power_of_two(demand.length) if kind == "padded" else demand.length
        options = (Bucket(kind, batch_size, size) for size in (length, tight.length))
        limit = estimate_seconds(tight) + compile_seconds / 2
        return next((bucket for bucket in options if estimate_seconds(bucket) <= limit), tight)

    def _propose_packed(self, demand: Demand) -> list[Bucket]:
        """Return the packed buckets that later calls are likely to fit."""
        if not demand.token_counts:
            return []
        dense_shape = get_dense_shape(max(demand.batch_size, self.max_batch_size), demand.length)
        deviation = statistics.pstdev(demand.token_counts) * math.sqrt(len(demand.token_counts))
        capacity = sum(demand.token_counts) + _HEADROOM_DEVIATIONS * deviation
        shortest = max(round_to_power_of_two(max(demand.token_counts)), min(_TYPICAL_LENGTH, math.ceil(capacity)))
        return [
            Bucket(
                "packed",
                *dense_shape,
                round_to_ladder(max(demand.assign_rows(row_length).row_count, capacity / row_length)),
                row_length,
            )
            for row_length in _list_row_lengths(shortest, 2)
        ]


def _list_tight_packings(demand: Demand, estimate_seconds: Callable[[Bucket], float]) -> list[Bucket]:
    """Return the cheapest packed buckets for `demand`, and the cheapest of those that accept a typical length."""
    if not demand.token_counts:
        return []
    dense_shape = get_dense_shape(demand.batch_size, demand.length)
    buckets = [
        Bucket("packed", *dense_shape, round_to_ladder(demand.assign_rows(length).row_count), length)
        for length in _list_row_lengths(max(demand.token_counts), 3)
    ]
    buckets.sort(key=estimate_seconds)
    return [*buckets[:2], *[bucket for bucket in buckets if bucket.row_length >= _TYPICAL_LENGTH][:1]]
