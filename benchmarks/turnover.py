"""Many clusters in one process: 300 in turn, then five at once. ``soak`` runs it."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from distributed import Client
from vitals import Vitals, leftovers, vitals_now

from jobqueue_core import make_cluster

# The allocator's arenas take about a hundred clusters to reach their size.
CLUSTERS = 300


def use_a_cluster(number, meet=lambda: None):
    with (
        make_cluster("slurm", memory="1GiB", n_workers=1) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(1, timeout=120)
        meet()
        assert client.submit(abs, -number).result() == number
        assert client.submit(os.getenv, "SLURM_JOB_ID").result() == cluster.jobs[0].id
        meet()
    assert [job.exit_code for job in cluster.jobs] == [0]


def main():
    vitals, start = Vitals(), time.monotonic()
    for number in range(CLUSTERS):
        use_a_cluster(number)
        vitals.sample(vitals_now())
    seconds = round(time.monotonic() - start)
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(use_a_cluster, range(5), [Barrier(5, timeout=180).wait] * 5))
    left = leftovers()
    print(
        json.dumps({"clusters": CLUSTERS, "seconds": seconds, "left": left, **vitals.by_thirds()})
    )
    problems = [*left, *vitals.growing()]
    return f"The turnover failed: {problems}" if problems else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        sys.exit(main())
