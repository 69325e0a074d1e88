"""Which walltimes the next scheduler_job tries."""

import time

import pytest

from jobqueue_core import ConfigError, JobState, Status, hookimpl
from jobqueue_core.batch.user_options import UserOptions
from jobqueue_core.detached.files import ClusterFiles, Record
from jobqueue_core.detached.scheduler_job.followed_job import FollowedJob, JobEndedError
from jobqueue_core.detached.scheduler_job.walltimes import Walltimes, walltimes_after
from jobqueue_core.options.sources import Config

HOUR = 3600
RAN = {"started_at": 1, "walltime": HOUR, "done": 5, "queue_seconds": 100}
STALLED = {"done": 4, "failed": 1}


@pytest.mark.parametrize(
    ("workers", "hours"), [(0, [2]), (0.5, [2]), (1, [2]), (12, [24, 12, 6, 3, 1.5])]
)
def test_after_a_job_without_progress_the_next_is_longer_than_any_pool(workers, hours):
    status = STALLED | {"workers_walltime": workers * HOUR}
    walltimes = walltimes_after(RAN, status, runs_to_its_end=True)
    assert walltimes == ([each * HOUR for each in hours], None, HOUR + 400)


@pytest.mark.parametrize(
    ("job", "status", "runs_to_its_end"),
    [
        ({}, {"done": 6}, True),
        ({}, STALLED, False),
        ({"notice_at": 9}, STALLED, True),
        ({"walltime": None}, STALLED, True),
    ],
    ids=["progress", "killed", "pre-empted", "no limit"],
)
@pytest.mark.parametrize("untried", [[], [2 * HOUR, HOUR]])
def test_otherwise_it_is_as_long_as_the_last(job, status, runs_to_its_end, untried):
    job = RAN | job | {"walltimes": {"untried": untried}}
    walltimes = walltimes_after(job, status, runs_to_its_end=runs_to_its_end)
    assert walltimes == Walltimes(proven=2 * HOUR if untried else None)


class Site:
    """Its plugin allows eight hours, and its batch scheduler two."""

    @hookimpl
    def adjust_job(self, job):
        if job.walltime.total_seconds() > 8 * HOUR:
            raise ConfigError("Too long.")
        return job

    @hookimpl
    def build_header(self, job):
        return [f"#SBATCH --time={job.walltime_clock}"]


@pytest.fixture
def job_asking_for(tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(
        '#!/bin/sh\nfor last; do :; done\ngrep -q "time=0[12]:" "$last" && exec echo 7\n'
        'echo "sbatch: error: Requested time limit is invalid" >&2; exit 1\n'
    )
    sbatch.chmod(0o700)
    keywords = {"scheduler_job": {}, "walltime": "1h", "submit_command": str(sbatch)}
    options = UserOptions("slurm", keywords | {"plugins": [Site()]}, Config())
    (files := ClusterFiles.of("mine")).create()
    return lambda walltimes: FollowedJob(files, options, Record.NEXT, walltimes)


@pytest.mark.parametrize(("hours", "accepted"), [([16, 8, 4, 2], 2), ([16, 8], 1)])
def test_a_walltime_that_is_refused_gives_way_to_the_next(job_asking_for, hours, accepted):
    job = job_asking_for(Walltimes([each * HOUR for each in hours]))
    job.submit()
    assert (job.known["id"], job.known["walltime"]) == ("7", accepted * HOUR)


@pytest.mark.parametrize("state", [JobState.PENDING, JobState.HELD])
def test_only_an_untried_walltime_that_waits_too_long_is_given_up(job_asking_for, state):
    job = job_asking_for(Walltimes([2 * HOUR], patience=HOUR))
    job.submit()
    job._judge(Status(state), serves=False)
    job.note(submitted_at=time.time() - 2 * HOUR)
    if state is JobState.PENDING:
        with pytest.raises(JobEndedError, match="has not started with a longer walltime"):
            job._judge(Status(state), serves=False)
        job.note(walltimes={"proven": 2 * HOUR})
    job._judge(Status(state), serves=False)
    assert job.known["state"] == str(state)
