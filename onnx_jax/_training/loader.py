"""Iterate over lists, generators and data loaders by epoch."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from onnx_jax._base.errors import InputError
from onnx_jax._training.batches import convert_batch, get_signature

END_OF_EPOCH: Any = object()
"""Follows the last batch of each epoch in a batch stream."""


class Loader:
    """The user's iterable `source`, which was passed to `fit` as `parameter_name`. Iterating gives one epoch."""

    def __init__(self, source: Any, parameter_name: str) -> None:
        if isinstance(source, Mapping | str) or not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise InputError(
                f"{parameter_name} must be an iterable of batches, such as a list, got {type(source).__name__}"
            )
        self._source = source
        self.length = _get_length(source)
        self.is_list = type(source) in (list, tuple)
        self.is_single_use = _is_single_use(source)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate_source():
            yield convert_batch(batch, copy_device_arrays=not self.is_list)
        if callable(end_epoch := getattr(self._source, "on_epoch_end", None)):  # where Keras's loaders shuffle
            end_epoch()

    def has_varied_shapes(self) -> bool:
        """Return whether the batches are expected to differ in shape, without advancing the source.

        A source that cannot be inspected is expected to end with a short batch if it has a length.
        """
        source = self._source
        if self.is_list:
            samples = (*source[:2], *source[-1:])
            try:
                return len({get_signature(convert_batch(batch, copy_device_arrays=False)) for batch in samples}) > 1
            except InputError:  # it is raised again when the run reaches that batch
                return False
        # The attributes of PyTorch's DataLoader tell whether its last batch is short.
        batch_size, example_count = getattr(source, "batch_size", None), _get_length(getattr(source, "dataset", None))
        if not (isinstance(batch_size, int) and example_count and self.length):
            return self.length is not None
        return batch_size < example_count < self.length * batch_size < example_count + batch_size

    def _iterate_source(self) -> Iterator[Any]:
        source = self._source
        if self.length and not hasattr(source, "__iter__"):  # its __getitem__ may never raise IndexError
            yield from map(source.__getitem__, range(self.length))
        elif self.length and isinstance(source, Iterator):
            # It may cycle forever. Or it restarts after StopIteration, which the previous epoch did not reach.
            yield from itertools.islice(itertools.chain(source, source), self.length)
        else:
            for batch in source:  # noqa: UP028  # `yield from` would close the user's generator
                yield batch

    def stream_epochs(self, epoch_count: int | None, first_epoch: int = 0) -> Iterator[Any]:
        """Yield the batches of each epoch up to `epoch_count`, and END_OF_EPOCH after each.

        With `epoch_count=None`, repeat for as long as the source can restart.
        """
        for epoch in itertools.count(first_epoch) if epoch_count is None else range(first_epoch, epoch_count):
            is_empty = True
            for batch in self:
                is_empty = False
                yield batch
            if is_empty and epoch and epoch_count:
                raise create_restart_error(epoch_count)
            if is_empty:
                return
            yield END_OF_EPOCH


def create_restart_error(epoch_count: int) -> InputError:
    return InputError(
        f"epochs={epoch_count} needs batches that can be iterated again, such as a list or a data loader: "
        "a generator is exhausted after one epoch"
    )


def _get_length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError, ValueError):  # as from PyTorch's DataLoader over an IterableDataset
        return None


def _is_single_use(source: Any) -> bool:
    """Return whether `source` certainly cannot restart. An iterator class that is written in Python may reset."""
    from tqdm import tqdm

    if isinstance(source, tqdm):
        return _is_single_use(source.iterable)
    return isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__)


class StepInput(NamedTuple):
    batches: list[Any]
    """The batches of one step. It is empty where an epoch ends together with the previous step."""
    ends_epoch: bool


def group_batches(stream: Iterable[Any], group_size: int) -> Iterator[StepInput]:
    """Split `stream` into groups of `group_size` batches, which can span epochs. The last one may be smaller."""
    group: list[Any] = []
    ends_epoch = False
    for batch in stream:
        if batch is END_OF_EPOCH:
            ends_epoch = True
        else:
            group.append(batch)
        if len(group) in (0, group_size):
            yield StepInput(group, ends_epoch)
            group, ends_epoch = [], False
    if group:
        yield StepInput(group, ends_epoch)
