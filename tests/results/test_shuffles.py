"""P2P shuffles while jobs come and go."""

import errno
import gc
import itertools
import time
from collections import Counter
from types import SimpleNamespace

import dask.array
import numpy
import pytest
from distributed import Client, SchedulerPlugin, futures_of, wait
from hypothesis import given
from hypothesis import strategies as st
from parked import failing_writes, files_in, give_up_jobs, kill_jobs

from jobqueue_core import JobFailedError
from jobqueue_core.results import is_barrier
from jobqueue_core.results.in_workers.shuffling import ArrayLayout
from jobqueue_core.testing import wait_until

SIZE = 30
VALUES = numpy.arange(SIZE * SIZE).reshape(SIZE, SIZE)


def rechunked(folder, seconds=0):
    """Rows become columns."""

    def read(block):
        row = block[0, 0] // SIZE
        with (folder / "runs").open("a") as runs:
            runs.write(f"{row}\n")
        time.sleep(seconds)
        return block

    rows = dask.array.from_array(VALUES, chunks=(1, SIZE)).map_blocks(read, meta=VALUES[:0, :0])
    # With no limit on their size, Dask would join the rows before it shuffles them.
    return rows.rechunk((SIZE, 1), method="p2p", block_size_limit=1)


def runs(folder):
    return len((folder / "runs").read_text().split()) if (folder / "runs").exists() else 0


def test_one_that_is_longer_than_any_job_finishes_with_a_file_for_each_input(start, tmp_path):
    park, most_files = tmp_path / "park", 0
    cluster = start(walltime="12s", drain_margin="4s", park_directory=park)
    cluster.adapt(maximum_jobs=1)
    with Client(cluster) as client:
        result = client.compute(rechunked(tmp_path, 0.4))
        while not result.done():
            most_files = max(most_files, len(files_in(park)))
            time.sleep(0.1)
        assert (result.result() == VALUES).all()
        assert len(cluster.jobs) >= 3
        assert SIZE / 2 < most_files < 2 * SIZE
        assert runs(tmp_path) <= SIZE + 8 / 0.4  # What the first job did.
        del result
        wait_until(lambda: not files_in(park))


def test_a_lower_maximum_waits_for_it(start, tmp_path, caplog):
    cluster = start(n_workers=2)
    with Client(cluster) as client:
        client.wait_for_workers(2)
        result = client.compute(rechunked(tmp_path, 0.3))
        wait_until(lambda: runs(tmp_path) > 4)
        cluster.adapt(maximum_jobs=1)
        assert (result.result() == VALUES).all()
        wait_until(lambda: any(job.ended_at for job in cluster.jobs))
    assert (runs(tmp_path), "restarted" in caplog.text) == (SIZE, False)


@pytest.mark.parametrize("park_limit", [None, 0])
def test_a_barrier_that_is_sent_elsewhere_does_not_fail(start, tmp_path, park_limit):
    """Dask ends a run whenever its barrier is taken off a worker, and keeps the inputs."""

    class Mover(SchedulerPlugin):
        moves = 0

        def transition(self, key, start, finish, *args, **details):
            if is_barrier(key) and finish == "processing" and not self.moves:
                self.moves += 1
                scheduler.loop.add_callback(scheduler.transitions, {key: "released"}, "moved")

    cluster, mover = start(n_workers=1, park_limit=park_limit), Mover()
    scheduler = cluster.scheduler
    scheduler.add_plugin(mover)
    with Client(cluster):
        assert (rechunked(tmp_path).compute() == VALUES).all()
    assert (mover.moves, runs(tmp_path)) == (1, 2 * SIZE)


def test_the_other_outputs_outlast_a_job_after_one_has_failed(start, tmp_path):
    def fails_once(block):
        time.sleep(0.1)
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ValueError
        return block

    cluster = start(n_workers=1)
    with Client(cluster):
        columns = rechunked(tmp_path).map_blocks(fails_once, meta=VALUES[:0, :0]).persist()
        futures = futures_of(columns)
        wait_until(lambda: any(each.status == "error" for each in futures))
        give_up_jobs(cluster)
        cluster.scale(1)
        wait(futures, timeout=120)
        assert Counter(each.status for each in futures) == {"error": 1, "finished": SIZE - 1}


def test_one_of_scattered_data_starts_again_without_its_futures(start, tmp_path):
    def slowly(block):
        (tmp_path / str(block[0, 0])).touch()
        time.sleep(0.1)
        return block

    cluster = start(n_workers=1)
    with Client(cluster) as client:
        parts = client.scatter([VALUES[at : at + 1] for at in range(SIZE)])
        rows = dask.array.concatenate(
            [dask.array.from_delayed(dask.delayed(slowly)(p), (1, SIZE), int) for p in parts]
        )
        result = client.compute(rows.rechunk((SIZE, 1), method="p2p", block_size_limit=1))
        del parts, rows
        gc.collect()
        wait_until(lambda: len(list(tmp_path.glob("[0-9]*"))) > 8)
        give_up_jobs(cluster)
        cluster.scale(1)
        assert (result.result(120) == VALUES).all()


@pytest.mark.parametrize("trouble", ["kill", "deleted file", "full disk"])
def test_trouble_while_it_runs_through_files(start, tmp_path, caplog, trouble):
    park = tmp_path / "park"
    cluster = start(n_workers=1, park_directory=park)
    with Client(cluster) as client:
        result = client.compute(rechunked(tmp_path, 0.1))
        wait_until(lambda: runs(tmp_path) > 2)
        give_up_jobs(cluster)
        before = runs(tmp_path)
        cluster.scale(1)
        wait_until(lambda: len(files_in(park)) > SIZE / 2)
        if trouble == "kill":
            kill_jobs(cluster)
        elif trouble == "deleted file":
            max(files_in(park), key=lambda file: file.stat().st_size).unlink()
        else:
            client.run(failing_writes(errno.ENOSPC))
        assert (result.result() == VALUES).all()
        if trouble == "kill":
            assert runs(tmp_path) < before + SIZE + SIZE / 2
        else:
            assert caplog.text.count("A shuffle ") == 1
        del result
        wait_until(lambda: not files_in(park))


def test_without_a_disk_one_that_no_job_outlives_stops_the_cluster(start, tmp_path):
    cluster = start(walltime="12s", drain_margin="4s", n_workers=1, park_limit=0)
    with Client(cluster), pytest.raises(JobFailedError, match=r"P2P.* 3 times.*park_directory"):
        rechunked(tmp_path, 1).sum().compute()


@st.composite
def two_ways_to_cut(draw):
    length = draw(st.integers(1, 7))
    cuts = [sorted(draw(st.lists(st.integers(0, length), max_size=3))) for _ in range(2)]
    return [tuple(numpy.diff([0, *each, length]).tolist()) for each in cuts]


@given(st.lists(two_ways_to_cut(), min_size=1, max_size=3))
def test_the_pieces_of_any_rechunk_make_up_the_new_chunks(axes):
    def chunks(sizes):
        ends = [list(itertools.pairwise([0, *itertools.accumulate(each)])) for each in sizes]
        for index in numpy.ndindex(*map(len, sizes)):
            yield index, whole[tuple(slice(*ends[axis][at]) for axis, at in enumerate(index))]

    old, new = zip(*axes, strict=True)
    shape = tuple(map(sum, old))
    whole = numpy.arange(numpy.prod(shape)).reshape(shape)
    layout = ArrayLayout(SimpleNamespace(old=old, new=new))
    pieces = {index: list(layout.split(chunk, index)) for index, chunk in chunks(old)}
    for index, chunk in chunks(new):
        mine = [pieces[source][slot] for source, slot in layout.slots(index, pieces)]
        assert numpy.array_equal(layout.join(mine, index), chunk)
