from datetime import timedelta

import pytest

from jobqueue_core import ConfigError
from jobqueue_core.testing import Bench

CLEAN = "jobqueue:\n  slurm:\n    walltime: 12:00:00\n    account: 0123\n    job-name: x\n"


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
def test_what_was_typed_counts_not_what_yaml_makes_of_it(load_config, text):
    load_config(text)
    header = Bench("slurm").header
    assert {"#SBATCH -t 12:00:00", "#SBATCH -A 0123", "#SBATCH -J x-00000000-1"} <= set(header)


def test_a_deliberate_number_keeps_its_meaning(load_config):
    load_config("jobqueue:\n  slurm:\n    walltime: 43200\n")
    assert Bench("slurm").walltime == timedelta(days=30)


def test_the_environment_beats_the_file(load_config, monkeypatch):
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__WALLTIME", "1:00:00")
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__ACCOUNT", "1e5")
    load_config(CLEAN)
    assert {"#SBATCH -t 01:00:00", "#SBATCH -A 1e5"} <= set(Bench("slurm").header)


def test_mistakes_name_their_file(load_config):
    load_config("jobqueue:\n  slurm:\n    wall-time: 1h\n")
    with pytest.warns(
        UserWarning, match=r"'wall_time' from .*jobqueue.yaml. Did you mean 'walltime'"
    ):
        Bench("slurm")
    load_config("jobqueue:\n  slurm:\n    memory: 4\n")
    with pytest.raises(ConfigError, match=r"jobqueue.yaml"):
        Bench("slurm")


def test_a_null_in_a_named_section_undoes_the_schedulers(load_config):
    load_config("jobqueue:\n  slurm: {queue: gpu, account: a}\n  plain: {queue: null}\n")
    header = Bench("slurm", config_name="plain").header
    assert "#SBATCH -A a" in header
    assert "#SBATCH -p gpu" not in header


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("jobqueue:\n  slurm:\n  cores: 8\n", "Indent it"),
        ("jobqueue:\n  SLURM: {cores: 8}\n", "Spell it slurm"),
    ],
)
def test_what_would_never_be_read_warns(load_config, text, advice):
    load_config(text)
    with pytest.warns(UserWarning, match=advice):
        Bench("slurm")


def test_a_profile_is_a_scheduler_with_defaults(load_config):
    load_config(
        "jobqueue:\n  mysite: {extends: slurm, queue: batch, walltime: 1:00:00}\n"
        "  loop: {extends: loop}"
    )
    assert {"#SBATCH -p batch", "#SBATCH -t 01:00:00"} <= set(Bench("mysite").header)
    with pytest.raises(ConfigError, match="extends itself"):
        Bench("loop")
