"""Results that outlive a job which is killed without notice."""

import errno

import numpy
from distributed import Client, wait
from parked import MIB, counting, failing_writes, files_in, is_parked, kill_jobs

from jobqueue_core.testing import wait_until


def test_what_is_costly_or_cannot_be_made_again_survives_and_the_cheap_is_not_written(
    start, tmp_path, caplog
):
    counted = counting(tmp_path)
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        wait(cheap := client.submit(counted, 1, 200 * MIB))
        costly = client.submit(counted, 2, 1000, 0.3)
        from_costly = client.submit(numpy.sum, client.submit(counted, 3, 1000, 0.3))
        from_released = client.submit(abs, client.scatter(-4))
        scattered = client.scatter(numpy.arange(5))
        client.publish_dataset(mine=(published := client.submit(counted, 5)))
        kept = [costly, from_costly, from_released, scattered, published]
        wait_until(lambda: all(is_parked(cluster, each) for each in kept))
        assert not is_parked(cluster, cheap)
        kill_jobs(cluster)
        sums = client.gather(client.map(numpy.sum, [*kept, cheap]))
        assert (sums, counted.runs()) == ([2000, 3000, 4, 10, 5, 200 * MIB], [1, 1, 2, 3, 5])
        wait_until(lambda: "(1 that must be computed again)" in caplog.text)
        client.unpublish_dataset("mine")
        client.cancel(kept)
        wait_until(lambda: not files_in(tmp_path / "park"))


def test_at_a_quota_insurance_is_given_back_and_that_is_said_once(start, tmp_path, caplog):
    counted = counting(tmp_path)
    cluster = start(n_workers=1, park_directory=tmp_path / "park")
    with Client(cluster) as client:
        first = [client.scatter(numpy.full(2 * MIB, n, dtype="uint8")) for n in range(4)]
        wait_until(lambda: all(is_parked(cluster, each) for each in first))
        client.run(failing_writes(errno.EDQUOT))
        later = client.map(counted, range(3), size=10, seconds=0.2)
        wait_until(lambda: "Disk quota exceeded" in caplog.text)
        wait_until(lambda: len(files_in(tmp_path / "park")) == 2)
        assert [each[0] for each in client.gather([*first, *later])] == [0, 1, 2, 3, 0, 1, 2]
    assert caplog.text.count("Disk quota exceeded") == 1
