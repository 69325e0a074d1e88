"""An xarray rechunk and a dataframe merge that span walltimes and a kill, with nothing set.

The guides' environment has their libraries, so this file runs itself there.
"""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INPUTS, SECONDS_EACH = 60, 2


def slowly(value):
    time.sleep(SECONDS_EACH)
    return value


def rechunk(folder):
    import dask.array
    import numpy
    import xarray

    values = numpy.random.default_rng(1).random((INPUTS, 40, 50))
    steps = dask.array.from_array(values, chunks=(1, -1, -1)).map_blocks(slowly, meta=values[:0])
    # So small an array would be joined first, or take the other method.
    with dask.config.set({"array.chunk-size": "16KiB", "array.rechunk.method": "p2p"}):
        series = xarray.Dataset({"a": (("t", "y", "x"), steps)}).chunk({"t": -1, "y": 4, "x": 5})
        series.to_zarr(folder / "out.zarr", consolidated=False)
    assert numpy.array_equal(
        xarray.open_zarr(folder / "out.zarr", chunks=None, consolidated=False).a, values
    )


def merge(folder):
    import dask.dataframe
    import pandas

    left = pandas.DataFrame({"key": [n * 7 % 500 for n in range(6000)], "n": range(6000)})
    right = pandas.DataFrame({"key": range(600), "word": [f"w{n}" for n in range(600)]})
    slow = dask.dataframe.from_pandas(left, INPUTS).map_partitions(slowly, meta=left[:0])
    merged = slow.merge(dask.dataframe.from_pandas(right, 60), on="key", broadcast=False)
    rows = (sorted(each.itertuples(index=False)) for each in (merged.compute(), left.merge(right)))
    assert next(rows) == next(rows)


def main(name, folder):
    import psutil
    from distributed import Client

    from jobqueue_core import make_cluster

    def second_job_has_results():
        held = sum(len(ws.has_what) for ws in [*cluster.scheduler.workers.values()])
        return cluster.jobs and cluster.jobs[0].ended_at and held > 8

    with (
        make_cluster("slurm", walltime="1m") as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as thread,
    ):
        cluster.adapt(maximum_jobs=1)
        work = thread.submit(globals()[name], Path(folder))
        while not (work.done() or second_job_has_results()):
            time.sleep(0.2)
        for worker in map(psutil.Process, client.run(os.getpid).values()):
            script = next(p for p in worker.parents() if p.parent().name() == "slurmstepd")
            for process in [script, *script.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        work.result()
    print(len(cluster.jobs), "jobs;", cluster.report().pools["default"].repeated_tasks, "repeats")
    assert len(cluster.jobs) >= 4


if __name__ == "__main__":
    main(*sys.argv[1:])
else:
    import pytest

    PYTHON = Path(__file__).parents[2] / ".venv/guides/bin/python"

    @pytest.mark.testbed("slurm")
    @pytest.mark.timeout(900)
    @pytest.mark.skipif(not PYTHON.exists(), reason="needs `scripts/setup guides`")
    def test_they_equal_what_is_computed_locally(tmp_path):
        def run(name):
            subprocess.run([PYTHON, __file__, name, tmp_path], check=True, timeout=800)

        with ThreadPoolExecutor() as pool:
            list(pool.map(run, ["rechunk", "merge"]))
