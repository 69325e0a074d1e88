from datetime import timedelta

import dask.config
import pytest

from jobqueue_core import ConfigError
from jobqueue_core.testing import Bench

CLEAN = "jobqueue:\n  slurm:\n    walltime: 12:00:00\n    account: 0123\n    job-name: x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text):
        (tmp_path / "jobqueue.yaml").write_bytes(text.encode())
        monkeypatch.setenv("DASK_CONFIG", str(tmp_path))
        dask.config.config["jobqueue"] = dask.config.collect([str(tmp_path)])["jobqueue"]

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("job-name", "job_name"),
        "base: &b {walltime: 12:00:00, account: 0123}\njobqueue: {slurm: {<<: *b, job-name: x}}",
    ],
)
def test_what_was_typed_counts_not_what_yaml_makes_of_it(load, text):
    load(text)
    header = Bench("slurm").header
    assert {"#SBATCH -t 12:00:00", "#SBATCH -A 0123", "#SBATCH -J x-00000000-1"} <= set(header)


def test_a_deliberate_number_keeps_its_meaning(load):
    load("jobqueue:\n  slurm:\n    walltime: 43200\n")
    assert Bench("slurm").walltime == timedelta(days=30)


def test_the_environment_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__WALLTIME", "1:00:00")
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__ACCOUNT", "1e5")
    load(CLEAN)
    assert {"#SBATCH -t 01:00:00", "#SBATCH -A 1e5"} <= set(Bench("slurm").header)


def test_mistakes_name_their_file(load):
    load("jobqueue:\n  slurm:\n    wall-time: 1h\n")
    with pytest.warns(
        UserWarning, match=r"'wall_time' from .*jobqueue.yaml. Did you mean 'walltime'"
    ):
        Bench("slurm")
    load("jobqueue:\n  slurm:\n    memory: 4\n")
    with pytest.raises(ConfigError, match=r"jobqueue.yaml"):
        Bench("slurm")
