"""Tests that a real job gets what was asked for. They look from inside the job where they can."""

# Cluster has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import pytest
from distributed.exceptions import WorkerStartTimeoutError

from jobqueue_core import ConfigError, JobFailedError, Status, SubmitError
from jobqueue_core.batch.client import BatchClient
from jobqueue_core.fleet import Rejected
from jobqueue_core.options.units import parse_duration
from jobqueue_core.testing.live_site import LiveSite, Start, wait_until

if TYPE_CHECKING:
    from jobqueue_core import JobqueueCluster

_CORES, _MEMORY = 2, 3 * 2**30
_NO_DEVICES = ("", "-1", "NoDevFiles")
# Seconds by which a scheduler's idea of a job's start, or its look at the clock, may be off.
_EARLY, _LATE = 20, 90


class GrantTests(LiveSite):
    """A test is skipped where neither the scheduler nor the node shows what a job has."""

    shortest_walltime: ClassVar[str] = "1m"
    """If `query_status` gives no deadline, one job is left to run into this limit."""
    gpu_options: ClassVar[Mapping[str, Any] | None] = {}
    """What a job with a GPU needs besides, such as a queue. ``None`` if the site has no GPUs."""
    node_options: ClassVar[Mapping[str, Any] | None] = {}
    """The same for a job of two nodes. While either is empty, a job that cannot start is a skip."""

    def test_a_job_is_granted_its_cores_and_memory(self, start: Start) -> None:
        impossible = self.cannot_ask_for
        template = self._bench(cores=_CORES)._template
        variables = template.variables(template.job())
        seen = {
            "cores": variables.cores,
            "memory": variables.memory,
            "usable": "$(unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc)",
            "online": "$(getconf _NPROCESSORS_ONLN)",
        }
        cluster = start(cores=_CORES, memory=_MEMORY, **self._showing(seen))
        said = _shown(self._with_workers(cluster, 1))
        number = {name: int(text) for name, text in said.items() if text.isdecimal() and int(text)}
        if "memory" in number and "memory" not in impossible:
            assert number["memory"] >= 0.9 * _MEMORY, (
                f"A job of memory='3GiB' was granted {number['memory']} bytes. Check the unit in "
                "build_header, and in Variables.memory."
            )
        is_confined = number["usable"] < min(number["online"], len(os.sched_getaffinity(0)))
        if "cores" in impossible:
            pytest.skip("the scheduler cannot ask for cores")
        if "cores" not in number and not is_confined:
            self._expect_a_bill_for(cluster, cores=_CORES)
            pytest.skip("to check a job's cores, give Variables.cores in job_variables")
        granted = number.get("cores", number["usable"])
        assert granted >= _CORES, (
            f"A job of cores={_CORES} was granted {granted}. Check that the scheduler reads the "
            "directive for job.cores, and puts them all on one node."
        )
        self._expect_a_bill_for(cluster, cores=_CORES)

    def test_a_job_is_granted_its_walltime(self, start: Start) -> None:
        if self._cannot_ask_for("walltime") or not self._bench()._template.policy.can_shorten:
            pytest.skip("the plugin does not ask for a walltime")
        asked = parse_duration(self.shortest_walltime).total_seconds()
        limit = {"walltime": self.shortest_walltime, "drain": False, "replace": False}
        cluster = start(**limit, job_script_prologue="sleep 86400 & wait", startup_timeout="1d")
        cluster.scale(jobs=1)
        try:
            cluster.wait_for_workers(1, timeout=5)  # None will come, but a refusal may.
        except SubmitError as error:
            pytest.fail(f"Check the walltime's unit, or raise shortest_walltime. {error}")
        except WorkerStartTimeoutError:
            pass
        started = wait_until(lambda: cluster.jobs and cluster.jobs[0].started_at, self.patience)
        assert started
        status = self._status(cluster)
        if status and status.deadline:
            granted = status.deadline.timestamp() - (status.started_at or started).timestamp()
        else:
            give_up = started.timestamp() + asked + _LATE
            wait_until(lambda: cluster.jobs[0].ended_at or time.time() > give_up, asked + 2 * _LATE)
            granted = time.time() - started.timestamp()
        assert asked - _EARLY <= granted <= asked + _LATE, (
            f"A job of walltime={self.shortest_walltime!r} was given {granted:.0f} s or more. "
            "Check the unit, and that the scheduler reads the directive."
        )

    def test_a_job_is_granted_its_gpu(self, start: Start) -> None:
        showing = self._showing({"devices": "${CUDA_VISIBLE_DEVICES-unset}"})
        cluster = self._if_the_site_can(start, "gpu_options", 1, gpus=1, **showing)
        (worker,) = cluster.scheduler_info["workers"].values()
        assert worker["resources"].get("GPU") == 1
        self._expect_a_bill_for(cluster, gpus=1)
        devices = _shown(cluster)["devices"]
        if devices == "unset":
            pytest.skip("the scheduler does not set CUDA_VISIBLE_DEVICES")
        assert devices not in _NO_DEVICES, (
            f"A job of gpus=1 has CUDA_VISIBLE_DEVICES={devices!r}. Check that the scheduler "
            "reads the directive for job.gpus."
        )

    def test_a_job_of_two_nodes_has_a_worker_on_each(self, start: Start) -> None:
        cluster = self._if_the_site_can(start, "node_options", 2, nodes=2, **self._showing({}))
        with cluster.get_client() as client:
            hosts = sorted(client.run(socket.gethostname).values())
        assert len(hosts) == len(set(hosts)) == 2, (
            f"A job of nodes=2 has workers on {hosts}. Ask for job.nodes different nodes, and have "
            "build_launcher run its command once on each."
        )
        assert len(cluster.jobs) == 1
        self._expect_a_bill_for(cluster, cores=2)

    def _expect_a_bill_for(self, cluster: JobqueueCluster, **asked: int) -> None:
        """A status and the script need not say what a job has, but must not say too little."""
        status = self._status(cluster)
        reported = dict(zip(("cores", "gpus"), _shown(cluster)["in_all"].split("+"), strict=True))
        for name, amount in asked.items():
            told = getattr(status, name, None)
            assert told is None or told >= amount, (
                f"A job that asked for {amount} {name} in all has Status.{name}={told}. Give what "
                "it was granted on all of its nodes, or None."
            )
            assert not 0 < int(reported[name]) < amount, (
                f"A job that asked for {amount} {name} in all was granted {reported[name]}. Check "
                "that the scheduler reads the directive, and check job_variables."
            )

    def _if_the_site_can(
        self, start: Start, attribute: str, workers: int, **options: Any
    ) -> JobqueueCluster:
        """A cluster of one such job. A plugin may know how to ask for what this site lacks."""
        needed = getattr(self, attribute)
        if needed is None:
            pytest.skip(f"{attribute} is None")
        try:
            cluster = start(**{**needed, **options})
        except ConfigError as error:
            if needed:
                raise
            pytest.skip(f"the plugin refuses it: {error}")
        try:
            return self._with_workers(cluster, workers)
        except (SubmitError, JobFailedError, WorkerStartTimeoutError) as error:
            if needed or any(job.started_at for job in cluster.jobs):
                raise
            pytest.skip(f"no such job starts here: set {attribute}. {error}")

    def _showing(self, expressions: Mapping[str, str]) -> dict[str, list[str]]:
        """The option that makes a job write these shell expressions to its log."""
        own = self.options.get("job_script_prologue") or []
        lines = [f'echo "granted {name}={text}"' for name, text in expressions.items()]
        lines.append('echo "granted in_all=$JOBQUEUE_GRANTED"')
        return {"job_script_prologue": [*lines, *([own] if isinstance(own, str) else own)]}

    def _status(self, cluster: JobqueueCluster) -> Status | None:
        template, job_id = cluster._pools[0].template, cluster.jobs[0].id
        if not template.policy.can_poll:
            return None
        statuses = BatchClient(template).poll([job_id])
        return None if isinstance(statuses, Rejected) else statuses.get(job_id)


def _shown(cluster: JobqueueCluster) -> dict[str, str]:
    log = cluster.jobs[0].log_path
    return dict(wait_until(lambda: re.findall(r"(?m)^granted (\w+)=(.*)$", log.read_text())))
