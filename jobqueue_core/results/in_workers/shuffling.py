"""Runs Dask's P2P shuffles through files, when the owner says so. No worker then keeps any state.

Each input writes one file: a table of offsets, and a record for each *slot*, which is the piece
that one output needs. Its task's result names that file, and the barrier's result names them all.
"""

# Dask's arrays have no annotations.
# mypy: allow-untyped-calls

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distributed import Reschedule, get_worker

from jobqueue_core.results.in_workers.records import (
    DamagedError,
    Files,
    packed,
    size_of,
    unpacked,
    why_of,
)

THROUGH_FILES = "This shuffle runs through jobqueue's files."
_OFFSET_BYTES = 8
_LAYOUTS_KEPT = 64
# Only for the time that reading may take.
_LARGEST_OUTPUT = 2**30


class FrameLayout:
    """A dataframe's shuffle. A column says to which output each row goes."""

    def __init__(self, spec: Any) -> None:
        self._spec, self._wanted = spec, set(spec.output_partitions)

    def split(self, frame: Any, source: int) -> Iterator[Any]:
        """As Arrow tables, since Dask's own way reconciles the partitions' types by those."""
        from dask.dataframe.dispatch import to_pyarrow_table_dispatch

        rows = frame.groupby(self._spec.column, sort=False).indices
        table = to_pyarrow_table_dispatch(frame, preserve_index=True)
        if self._spec.drop_column:
            table = table.drop([self._spec.column])
        for output in range(self._spec.npartitions):
            yield table.take(rows[output]) if output in rows and output in self._wanted else None

    def slots(self, output: int, sources: Sequence[int]) -> Iterator[tuple[int, int]]:
        return ((source, output) for source in sorted(sources))

    def join(self, pieces: list[Any], output: int) -> Any:
        import numpy
        from distributed.shuffle import _arrow

        spec = self._spec
        if tables := [piece for piece in pieces if piece is not None]:
            table = _arrow.concat_tables(tables)  # They are in order already.
            source = numpy.zeros(len(table), "int8")
            table = table.append_column(_arrow._INPUT_PARTITION_ID_COLUMN, [source])
            return _arrow.convert_shards([table], spec.meta, spec.column, spec.drop_column)
        return spec.meta.drop(columns=spec.column) if spec.drop_column else spec.meta.copy()


class ArrayLayout:
    """An array's rechunk. Along each axis, an output overlaps some inputs."""

    def __init__(self, spec: Any) -> None:
        from dask.array.rechunk import old_to_new

        self._cuts: list[list[list[slice]]] = [[[] for _ in sizes] for sizes in spec.old]
        """For each axis and input, the slices that outputs take."""
        self._takes: list[list[list[tuple[int, int]]]] = [[[] for _ in sizes] for sizes in spec.new]
        """For each axis and output, each input and which of its slices."""
        for axis, outputs in enumerate(old_to_new(spec.old, spec.new)):
            for output, overlaps in enumerate(outputs):
                for source, cut in overlaps:
                    self._takes[axis][output].append((source, len(self._cuts[axis][source])))
                    self._cuts[axis][source].append(cut)

    def split(self, array: Any, source: tuple[int, ...]) -> Iterator[Any]:
        return (array[cut] for cut in itertools.product(*_along_axes(self._cuts, source)))

    def slots(self, output: tuple[int, ...], sources: object) -> Iterator[tuple[Any, int]]:
        for takes in itertools.product(*_along_axes(self._takes, output)):
            source, slot = tuple(index for index, _ in takes), 0
            for cuts, (_, which) in zip(_along_axes(self._cuts, source), takes, strict=True):
                slot = slot * len(cuts) + which
            yield source, slot

    def join(self, pieces: list[Any], output: tuple[int, ...]) -> Any:
        from dask.array.core import concatenate3

        for takes in reversed(_along_axes(self._takes, output)):
            pieces = [pieces[at : at + len(takes)] for at in range(0, len(pieces), len(takes))]
        return concatenate3(pieces[0])


def _along_axes(axes: Sequence[Sequence[Any]], index: tuple[int, ...]) -> list[Any]:
    return [axis[at] for axis, at in zip(axes, index, strict=True)]


class FileShuffles:
    """Stands in front of the three methods by which tasks reach Dask's own shuffle plugin."""

    def __init__(
        self, p2p: Any, files: Files, ask_owner: Callable[..., Any], on_disk: Callable[..., Any]
    ) -> None:
        self._files, self._ask_owner, self._on_disk = files, ask_owner, on_disk
        self._layout = functools.lru_cache(_LAYOUTS_KEPT)(self._fetch_layout)
        self._add, p2p.add_partition = p2p.add_partition, self.add_partition
        self._barrier, p2p.barrier = p2p.barrier, self.barrier
        self._get, p2p.get_output_partition = p2p.get_output_partition, self.get_output_partition

    def add_partition(self, data: Any, partition_id: Any, id: str) -> Any:
        try:
            return self._add(data, partition_id, id)
        except RuntimeError as error:
            if str(error) != THROUGH_FILES:
                raise
        pieces = self._layout(id).split(data, partition_id)
        payloads = [[] if piece is None else packed(piece) for piece in pieces]
        start = _OFFSET_BYTES * (len(payloads) + 1)
        offsets = list(itertools.accumulate(map(size_of, payloads), initial=start))
        name = self._ask_owner("jobqueue_shuffle_file", shuffle=id, size=offsets[-1])
        if not name:
            raise _again()
        records = [(f"{name} slot {slot}", payload) for slot, payload in enumerate(payloads)]
        table = struct.pack(f"<{len(offsets)}Q", *offsets)
        write = functools.partial(self._files.write_records, name, 0, records, table)
        try:
            self._on_disk(write, offsets[-1], again=False)
        except OSError as error:
            raise self._failed(id, error) from None
        self._ask_owner("jobqueue_shuffle_wrote", name=name)
        return partition_id, name, offsets[-1]

    def barrier(self, id: str, inputs: Sequence[Any]) -> Any:
        """Dask's own inputs give the number of their run."""
        of_dask = sum(isinstance(each, int) for each in inputs)
        if of_dask == len(inputs):
            return self._barrier(id, inputs)
        if of_dask:  # The owner has them made again.
            raise Reschedule
        return {source: (name, size) for source, name, size in inputs}

    def get_output_partition(self, id: str, inputs: Any, output: Any, **more: Any) -> Any:
        if isinstance(inputs, int):
            return self._get(id, inputs, output, **more)
        layout = self._layout(id)
        places = [(slot, *inputs[source]) for source, slot in layout.slots(output, inputs)]
        at_most = sum(size for *_, size in places)
        try:
            payloads = self._on_disk(
                lambda: [self._read(*place) for place in places],
                min(at_most, _LARGEST_OUTPUT),
                again=True,
            )
        except OSError as error:
            raise self._failed(id, error) from None
        return layout.join([unpacked(each) if each else None for each in payloads], output)

    def _read(self, slot: int, name: str, size: int) -> memoryview:
        entry = self._files.read(name, slot * _OFFSET_BYTES, 2 * _OFFSET_BYTES)
        start, end = struct.unpack("<2Q", entry)
        if not start < end <= size:
            raise DamagedError
        return self._files.read_record(name, start, end - start, f"{name} slot {slot}")

    def _fetch_layout(self, id: str) -> Any:
        spec = self._ask_owner("jobqueue_shuffle_spec", shuffle=id)
        if spec is None:
            raise _again()
        return ArrayLayout(spec) if hasattr(spec, "old") else FrameLayout(spec)

    def _failed(self, id: str, error: OSError) -> Exception:
        key, trouble = get_worker().get_current_task(), why_of(error)
        runs_again = self._ask_owner("jobqueue_shuffle_failed", shuffle=id, key=key, why=trouble)
        return _again() if runs_again else error


def _again() -> Exception:
    """For a task whose shuffle has been restarted. Dask's tasks take it as a call to run again."""
    from distributed.shuffle._exceptions import ShuffleClosedError

    return ShuffleClosedError()
