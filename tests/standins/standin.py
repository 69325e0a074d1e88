"""Stand-ins for the commands of some schedulers: ``standin.py SCHEDULER COMMAND ARG...``.

They really start the script. What they print follows the transcripts in each plugin's tests.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path(os.environ["STANDIN_STATE"])


def start(script, name, variables, size=0, inherit=True):
    """A size of 0 is a plain job, whose one element has the index 0."""
    number = len(list(STATE.glob("*.json"))) + 1
    pids = {}
    for index in range(1, size + 1) or [0]:
        environment = {**(os.environ if inherit else {}), **variables(number, index)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        pids[index] = subprocess.Popen(
            [script], env=environment, start_new_session=True, **quiet
        ).pid
    (STATE / f"{number}.json").write_text(json.dumps({"name": name, "pids": pids}))
    return number


def elements(job_id=""):
    """Number, index, name and pid (0 once ended) of what an id names, or of every job."""
    number, first, last = re.match(r"(\d*)(?:\[(\d+)(?:-(\d+))?)?", job_id).groups()
    for path in sorted(STATE.glob(f"{number or '*'}.json")):
        job = json.loads(path.read_text())
        for index, pid in job["pids"].items():
            if not first or int(first) <= int(index) <= int(last or first):
                yield path.stem, int(index), job["name"], pid if alive(pid) else 0


def alive(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def kill(job_id):
    pids = [pid for *_, pid in elements(job_id) if pid]
    for pid in pids:
        os.killpg(pid, signal.SIGTERM)
    return bool(pids)


def value(arguments, flag):
    return arguments[arguments.index(flag) + 1] if flag in arguments else ""


def ids(arguments):
    return [word for word in arguments if word[0].isdigit()]


def fail(code, message):
    print(message, file=sys.stderr)
    sys.exit(code)


def queue_of(text):
    return (re.findall(r"(?m)^#\w+ -q (\S+)", text) or [None])[0]


def lsf(command, arguments):
    if command == "lsid":
        print("volclava project 2.2, Dec 25 2026\n\nMy cluster name is testbed")
    elif command == "bparams":
        print("Mbatchd reserves resources based on job tasks:\n    RESOURCE_RESERVE_PER_TASK = N")
    elif command == "bsub":
        script = STATE / f"script-{os.getpid()}"
        script.write_text(text := sys.stdin.read())
        script.chmod(0o700)
        if queue := queue_of(text):
            fail(255, f"{queue}: No such queue. Job not submitted.")
        name, size = re.fullmatch(r"([^\[]+)(?:\[1-(\d+)\])?", value(arguments, "-J")).groups()
        number = start(
            script, name, lambda n, i: {"LSB_JOBID": str(n), "LSB_JOBINDEX": str(i)}, int(size or 0)
        )
        print("Memory limit not given: 4096 MB assumed for project <2024>", file=sys.stderr)
        print(f"Job <{number}> is submitted to default queue <normal>.")
    elif command == "bjobs":
        rows = [
            row
            for i in ids(arguments) or [""]
            for row in elements(i)
            if row[3] or "-a" in arguments
        ]
        if not rows:
            fail(254, "No unfinished job found")
        print("JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME")
        for number, index, name, pid in rows:
            state, suffix = "RUN" if pid else "DONE", f"[{index}]" if index else ""
            usage = "12/25-08:30:00 default 000:00:00.00 0 0 - - -"
            rest = usage if "-W" in arguments else "Dec 25 08:30"
            print(f"{number:7} alice   {state:5} normal     node1  node1  {name}{suffix} {rest}")
    elif gone := [job_id for job_id in arguments if not kill(job_id)]:
        fail(255, "\n".join(f"Job <{job_id}>: Job has already finished" for job_id in gone))


def pbs(command, arguments):
    def full_id(number, index):
        return f"{number}[{index}].node1" if index else f"{number}.node1"

    if command == "qsub":
        if queue_of(Path(arguments[-1]).read_text()):
            fail(170, "qsub: Unknown queue")
        size = int(value(arguments, "-J")[2:] or 0)
        if size and value(arguments, "-r") != "y":  # As at a site whose default is -r n.
            fail(255, "qsub:  cannot submit non-rerunable Array Job")
        number = start(
            arguments[-1],
            value(arguments, "-N"),
            lambda n, i: {"PBS_JOBID": full_id(n, i), "PBS_ARRAY_INDEX": str(i)},
            size,
            inherit=False,
        )
        print(f"Note: 3 days left\n{number}{'[]' if size else ''}.node1")
    elif command == "qselect":
        rows = [row for row in elements() if row[3] and row[2] == value(arguments, "-N")]
        print(*{f"{number}{'[]' if index else ''}.node1" for number, index, *_ in rows})
    elif command == "qstat":
        jobs = {}
        for job_id in [] if "-x" in arguments else ids(arguments):
            if any(pid for *_, pid in elements(job_id)):
                jobs[job_id] = {"job_state": "B"}
                for number, index, _, pid in elements(job_id):
                    ended = {"job_state": "X", "comment": "Subjob finished", "Exit_status": 0}
                    jobs[full_id(number, index)] = {"job_state": "R"} if pid else ended
        print(json.dumps({"pbs_version": "23.06.06", **({"Jobs": jobs} if jobs else {})}))
        if "-x" in arguments:
            fail(0, f"qstat: PBS is not configured to maintain job history {arguments[-1]}")
        if not jobs:
            fail(153, f"qstat: Unknown Job Id {arguments[-1]}")
    elif not kill(*arguments):
        fail(153, f"qdel: Unknown Job Id {arguments[0]}")


def cobalt(command, arguments):
    if command == "qsub":
        text = Path(arguments[-1]).read_text()
        if not re.match(r"#!.*\n(#COBALT .*\n)*#COBALT -n ", text):
            fail(1, "No required options provided")
        if queue := queue_of(text):
            fail(1, f"<Fault 1001: \"trying to add job to non-existent queue '{queue}'\">")
        name = value(arguments, "--jobname")
        print(start(arguments[-1], name, lambda n, _: {"COBALT_JOBID": str(n)}, inherit=False))
        fail(1, 'Job routed to queue "default".')  # The exit code that one user reported.
    elif command == "qstat":
        rows = [row for job_id in ids(arguments) or [""] for row in elements(job_id) if row[3]]
        if ids(arguments) and not rows:
            sys.exit(1)
        column = value(arguments, "--header").partition(":")[2]
        print(f"JobID  {column}      \n==================")
        for number, _, name, _ in rows:
            print(f"{number:6} {name if column == 'JobName' else 'running'}    ")
    else:
        print("      Deleted Jobs\nJobID  User   \n==============")
        for job_id in filter(kill, arguments):
            print(f"{job_id:6} alice  ")


def flux(_, arguments):
    """Each copy is a job of its own, whose id is its number in letters."""
    seen = Path(__file__).parents[2] / "plugins/jobqueue_flux/tests/transcripts.jsonl"
    seen = {record["case"]: record for record in map(json.loads, seen.read_text().splitlines())}
    to_id, to_number = (
        str.maketrans("0123456789", "ABCDEFGHJK"),
        str.maketrans("ABCDEFGHJK", "0123456789"),
    )

    def id_of(number):
        return "f" + f"{int(number):06}".translate(to_id)

    def entry(number, _, name, pid):
        case = "running on two nodes" if pid else "cancelled while waiting"
        changed = {"jobid": id_of(number), "name": name, "expiration": 0, "nodelist": "node1"}
        return json.loads(seen[case]["stdout"]) | changed

    verb, *arguments = arguments
    flags = dict(word.split("=", 1) for word in arguments if re.match("--.*=", word))
    numbers = [str(int(w[1:].translate(to_number))) for w in arguments if re.match("f[A-K]{6}", w)]
    if verb == "submit":
        if "--queue" in flags:
            fail(1, f"[Errno 1] Invalid queue '{flags['--queue']}' specified")
        # The real one prints the ids of copies in no fixed order.
        for copy in range(int(flags.get("--cc", "1-1")[2:]), 0, -1):
            name = flags["--job-name"].replace("{cc}", str(copy))
            variables = {"FLUX_JOB_CC": str(copy)}
            print(
                id_of(
                    start(
                        arguments[-1], name, lambda n, _, v=variables: v | {"FLUX_JOB_ID": id_of(n)}
                    )
                )
            )
    elif verb == "jobs":
        rows = [row for number in numbers or [""] for row in elements(number) if numbers or row[3]]
        entries = [entry(*row) for row in rows]
        print(json.dumps(entries[0] if len(numbers) == 1 else {"jobs": entries}))
    elif verb != "cancel":
        fail(1, f"flux: `{verb}' is not a command of this stand-in")
    elif gone := [id_of(number) for number in numbers if not kill(number)]:
        fail(1, "\n".join(f"flux-cancel: ERROR: {job_id}: job is inactive" for job_id in gone))


if __name__ == "__main__":
    {"lsf": lsf, "pbs": pbs, "cobalt": cobalt, "flux": flux}[sys.argv[1]](sys.argv[2], sys.argv[3:])
