"""DRMAA as commands: ``session.py submit|status|cancel [ID...]``, each in a short-lived process.

So the library, which can hang or crash and allows one session to a process, never runs in the
user's. It is run by path, and imports nothing of jobqueue.
"""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

_DEBIANS_LIBRARY = "/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0"
_GRID_ENGINE = r"\s*([SUA]?GE|OGS/GE|OCS|GCS)\b"
_SLURMS_GONE = "already completing or completed|Invalid job id specified"


def submit(session: Any, job: dict[str, Any]) -> list[str]:
    template = session.createJobTemplate()
    template.remoteCommand = job["command"]
    template.jobName, template.workingDirectory = job["name"], job["directory"]
    template.outputPath, template.joinFiles = f":{job['output']}", True
    template.nativeSpecification = job["native_specification"]
    if job["size"] == 1:
        return [session.runJob(template)]
    return list(session.runBulkJobs(template, 1, job["size"], 1))


def status(session: Any, job_id: str) -> str:
    word: str = session.jobStatus(job_id)
    # Grid Engine shows a new session no job that has ended. So this one is still queued, in Eqw.
    if word == "failed" and re.match(_GRID_ENGINE, str(session.drmsInfo)):
        return "error_state"
    return word


def main(verb: str, *job_ids: str) -> None:
    if "DRMAA_LIBRARY_PATH" not in os.environ and os.path.exists(_DEBIANS_LIBRARY):
        os.environ["DRMAA_LIBRARY_PATH"] = _DEBIANS_LIBRARY
    import drmaa  # This loads the library.

    answer: dict[str, str] = {}
    with drmaa.Session() as session:
        if verb == "submit":
            answer = dict.fromkeys(submit(session, json.load(sys.stdin)), "submitted")
        for job_id in job_ids:
            try:
                if verb == "cancel":
                    session.control(job_id, drmaa.JobControlAction.TERMINATE)
                else:
                    answer[job_id] = status(session, job_id)
            except drmaa.InvalidJobException:
                pass  # It has ended, and only the session that submitted it could know how.
            except drmaa.InternalException as error:
                if not re.search(_SLURMS_GONE, str(error)):
                    raise
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
