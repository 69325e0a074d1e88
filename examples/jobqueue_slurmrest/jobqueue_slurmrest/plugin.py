"""A scheduler behind HTTP: slurmrestd of Slurm 22.05, through curl 7.76 or later.

Each request is a `Command`, so the core gives it a time limit, retries it and can run it over ssh.
A directive is one property of the job, as in ``job_extra_directives=["qos = debug"]``.
"""

import getpass
import json
import os
import shlex
from dataclasses import dataclass
from typing import Annotated

from jobqueue_core import (
    Command,
    CommandError,
    Failure,
    JobState,
    Status,
    SubmitError,
    Syntax,
    Variables,
    hookimpl,
)

STATES = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED"), JobState.PENDING),
    **dict.fromkeys(("RUNNING", "COMPLETING", "SUSPENDED"), JobState.RUNNING),
    **dict.fromkeys(("FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"), JobState.FAILED),
    "COMPLETED": JobState.COMPLETED,
    "CANCELLED": JobState.CANCELLED,
    "TIMEOUT": JobState.TIMEOUT,
}
FAILURES = {
    # curl's codes for a connection that failed, timed out or broke.
    Failure.OUTAGE: r"curl: \((7|28|52|56)\)|Unable to contact slurm controller",
    Failure.LIMIT: r"job submit limit",
}


@dataclass(frozen=True)
class Options:
    walltime: str = "30m"
    url: Annotated[str, "Where slurmrestd listens."] = "http://localhost:6820"
    token_command: Annotated[str, "A command that prints your token."] = "scontrol token"


@hookimpl
def declare_options():
    return Options


@hookimpl
def directive_syntax():
    settings = {"walltime": "time_limit", "queue": "partition", "cores": "cpus_per_task"}
    patterns = {name: rf"^{key}\s*=\s*(.*)" for name, key in settings.items()}
    return Syntax(prefix="", settings=patterns, bare_walltimes=("M",))


@hookimpl
def build_header(job):
    properties = {
        "cpus_per_task": job.cores,
        "memory_per_node": job.memory_mib,
        "time_limit": job.walltime_minutes,
        "gres": job.gpus and f"gpu:{job.gpus}",
        "partition": job.queue,
        "account": job.billed_to,
    }
    return [f"{key} = {value}" for key, value in properties.items() if value]


@hookimpl
def submit_command(job, header, script_text):
    own = {key.strip(): value.strip() for key, _, value in (h.partition("=") for h in header)}
    properties = {
        "tasks": 1,
        "current_working_directory": str(job.working_directory),
        "environment": {"PATH": os.environ["PATH"]},
        "standard_output": "/dev/null",  # The script writes its own log.
        **own,
        "name": job.unique_name,
    }
    token = yield from fetch_token(job)
    return request(job, token, "POST", "job/submit", {"job": properties, "script": script_text})


@hookimpl
def parse_job_id(result):
    reply = reply_in(result)
    if "job_id" not in reply or reply["errors"]:
        words = (error.get("description") or error["error"] for error in reply.get("errors", ()))
        raise SubmitError(f"slurmrestd says: {'; '.join(words)}" if reply else result.message)
    return str(reply["job_id"])


@hookimpl
def classify_failure(result):
    if "Invalid job id specified" in result.stdout:
        return Failure.GONE
    return result.classify(FAILURES)


@hookimpl
def find_submission(job):
    return [
        str(entry["job_id"])
        for entry in (yield from list_jobs(job))
        if entry["name"].endswith(f"-{job.tag}") and not status_of(entry).state.ended
    ]


@hookimpl
def job_variables():
    return Variables(job_id="${SLURM_JOB_ID:-}", cores="${SLURM_CPUS_ON_NODE:-}")


@hookimpl
def query_status(job, job_ids):
    entries = {str(entry["job_id"]): entry for entry in (yield from list_jobs(job))}
    return {job_id: status_of(entries[job_id]) for job_id in job_ids if job_id in entries}


@hookimpl
def cancel(job, job_ids):
    token = yield from fetch_token(job)
    return [request(job, token, "DELETE", f"job/{job_id}") for job_id in job_ids]


def fetch_token(job):
    """A new one each time, since they expire. scontrol prints SLURM_JWT=<token>."""
    result = yield Command(shlex.split(job.options.token_command))
    return result.checked().stdout.strip().removeprefix("SLURM_JWT=")


def request(job, token, method, path, body=None):
    """The token goes on stdin, since other users can read a command line."""
    settings = [
        ("header", f"X-SLURM-USER-NAME: {getpass.getuser()}"),
        ("header", f"X-SLURM-USER-TOKEN: {token}"),
    ]
    if body:
        settings += [("header", "Content-Type: application/json"), ("data", json.dumps(body))]
    config = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings)
    url = f"{job.options.url}/slurm/v0.0.38/{path}"
    argv = ["curl", "--silent", "--show-error", "--fail-with-body", "--config", "-"]
    return Command([*argv, "--request", method, url], stdin=config, secrets=[token])


def reply_in(result):
    """The JSON object in the output, or an empty one. A wrapper may print a banner around it."""
    try:
        return json.JSONDecoder().raw_decode(result.stdout, result.stdout.index("{"))[0]
    except ValueError:
        return {}


def list_jobs(job):
    token = yield from fetch_token(job)
    result = yield request(job, token, "GET", "jobs")
    reply = reply_in(result.checked())
    if "jobs" not in reply or reply["errors"]:
        raise result.unexpected()
    return reply["jobs"]


def status_of(entry):
    if entry["job_state"] not in STATES:
        raise CommandError(f"Job {entry['job_id']} has the unknown state {entry['job_state']}.")
    reason = entry["state_reason"]
    return Status(STATES[entry["job_state"]], "" if reason == "None" else reason)
