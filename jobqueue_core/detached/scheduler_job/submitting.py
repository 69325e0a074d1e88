"""How an owner that runs in a job submits other jobs."""

from __future__ import annotations

import shutil
import socket
from typing import Any

from jobqueue_core.batch.client import BatchClient
from jobqueue_core.batch.configure import configure
from jobqueue_core.errors import ConfigError
from jobqueue_core.fleet import Rejected
from jobqueue_core.host.ssh import Ssh

ADVICE = (
    "If compute nodes may not submit jobs, name a login node that they can reach with ssh, as in "
    'scheduler_job={"submit_host": "login1"}.'
)


def way_to_submit(
    scheduler: str, keywords: dict[str, Any], host: str | None, job: dict[str, Any]
) -> str:
    """The ``submit_host`` to use from this node, or nothing. It may be a laptop's alias."""
    problems = []
    if host:
        answer = Ssh(host).shell("true")
        if not answer.returncode:
            return host
        problems.append(answer.message)
    template = configure(scheduler, keywords | {"submit_host": ""})
    program = template.first_command(template.job()).argv[0]
    if not shutil.which(program):
        problems.append(f"{program} is not on its PATH.")
    elif template.policy.can_poll and "id" in job:
        status = BatchClient(template).poll([job["id"]])
        if not isinstance(status, Rejected):
            return ""
        problems.append(status.message)
    else:
        return ""
    node = f"The scheduler_job's node, {socket.gethostname()}, cannot submit jobs."
    raise ConfigError("\n".join([node, *problems, ADVICE]))
