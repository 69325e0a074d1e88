"""What the script asks for and starts, for several nodes and for GPUs."""

import pytest

from jobqueue_core.testing import Bench


@pytest.mark.parametrize(
    ("scheduler", "texts"),
    [
        ("slurm", ["-N 3\n", "--cpus-per-task=4", "--nodes=3"]),
        ("lsf", ["-n 12\n", "span[ptile=4]", "blaunch -z"]),
        ("pbs", ["select=3:ncpus=4", "place=scatter", "pbsdsh -n "]),
        ("torque", ["nodes=3:ppn=4", "pbsdsh -u "]),
        ("oar", ["/nodes=3/core=4", "oarsh"]),
    ],
)
def test_several_nodes_in_each_schedulers_words(scheduler, texts):
    script = Bench(scheduler, nodes=3, cores=4).script
    assert [text for text in texts if text not in script] == []


def test_gpus_get_a_worker_each_unless_another_command_sees_to_them():
    assert "--nworkers 4 --nthreads 1" in (script := Bench("slurm", gpus=4).script)
    assert "--resources GPU=1 " in script
    assert "--resources GPU=4 " in Bench("slurm", gpus=4, processes=1).script
    script = Bench("slurm", gpus=4, worker_command="dask_cuda.cli").script
    assert ("--nworkers" in script, "--resources" in script) == (False, False)
