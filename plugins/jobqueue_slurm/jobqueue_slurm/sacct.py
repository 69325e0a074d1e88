"""Asks sacct how jobs ended that squeue has forgotten."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from jobqueue_core import Command, Dialogue, Status
from jobqueue_slurm import grants, squeue, states

# A state may go on, as in "CANCELLED by 1000". Elements that never started share one row.
_ROW = re.compile(
    r"(?m)^(\d[\d_]*)\|([A-Z_]+)[^|\n]*\|(\d{1,3}:\d{1,3})\|([^|\n]*)"
    r"(?:\|([^|\n]*)\|([^|\n]*)\|(.*))?$",
    re.A,
)
_FIELDS = "JobID,State,ExitCode,NodeList,Start,End,AllocTRES"


def statuses(numbers: Sequence[str], cluster: str) -> Dialogue[dict[str, Status]]:
    # In a federation, the record is that of the cluster which ran the job.
    argv = ["sacct", *(squeue.on(cluster) or ["--federation"]), "--allocations", "--noheader"]
    argv += ["--parsable2", f"--jobs={','.join(numbers)}", f"--format={_FIELDS}"]
    result = yield Command(argv, env={"SACCT_*": None, **grants.IN_SECONDS})
    found = {}
    for job_id, word, ending, nodes, start, end, resources in _ROW.findall(result.checked().stdout):
        if word in states.STATE_OF and states.STATE_OF[word].ended:
            # sacct prints 0:0 also for a job that was killed.
            code = "" if ending == "0:0" and word != "COMPLETED" else ending
            status = replace(
                states.status(word, code, ""),
                node=nodes if re.fullmatch(r"[\w.-]+", nodes) else "",
                interruption=states.INTERRUPTION_OF.get(word),
            )
            if nodes != "None assigned":
                status = grants.with_grant(status, start, end, resources)
            found[f"{job_id};{cluster}" if cluster else job_id] = status
    return found
