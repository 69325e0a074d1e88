"""Shell code by which a running job learns of its nodes, and reaches them."""

from __future__ import annotations

import shlex

COUNT = '$(sort -u "${PBS_NODEFILE:-/dev/null}" | wc -l)'

# No variable tells a job its memory. qstat has the sum over the nodes, such as "4gb".
MEMORY_OF_EACH = f"""$(qstat -f "${{PBS_JOBID:-none}}" 2>/dev/null | awk -v nodes="{COUNT}" '
    $1 == "Resource_List.mem" && nodes > 0 {{
        unit = tolower($3) "b"; sub(/^[0-9]+/, "", unit)
        printf "%.0f", int($3 * 1024 ^ index("kmgtp", substr(unit, 1, 1)) / nodes); exit
    }}')"""

# Shell words that ask the server. A job that cannot reach it must start all the same.
_ASK = (
    """PATH="$PATH:$(sed -n 's/^PBS_EXEC=//p' "${PBS_CONF_FILE:-/etc/pbs.conf}")/bin" timeout 10"""
)
# PBS_NODENUM counts the job's hosts from 0, in the order of the node file.
_THIS_HOST = (
    """$(awk -v n="${PBS_NODENUM:-0}" '!seen[$0]++ && i++ == n' "${PBS_NODEFILE:-/dev/null}")"""
)


def _first_count(*commands: str) -> str:
    """The first number above 0 that these commands print."""
    return f"""$({{ set +e; {"; ".join(commands)}; }} 2>/dev/null | awk '$1 > 0 && !seen++')"""


def _cores_of_node(question: str, attribute: str) -> str:
    # The processors come second, since they count threads that the site may not charge for.
    told = f"""{_ASK} {question} | awk '$1 == "{attribute}" {{ print $3 }}'"""
    return _first_count(f'host="{_THIS_HOST}"', told, "getconf _NPROCESSORS_ONLN")


ALL_CORES_ON_PBS = _cores_of_node('pbsnodes -v "${host%%.*}"', "resources_available.ncpus")
ALL_CORES_ON_TORQUE = _cores_of_node('pbsnodes "${host:-none}"', "np")

# NCPUS is the ompthreads of the first chunk. exec_host has the cores of each: "a/0*4+a/1*4+b/0".
CORES_OF_CHUNKS = _first_count(
    f"""{_ASK} qstat -f "${{PBS_JOBID:-none}}" | tr -d '\\n\\t' """
    r"""| sed -n 's/.* exec_host = \([^ ]*\).*/\1/p' | tr + '\n' | awk -F '[/*]' """
    """'NR == 1 { host = $1 } $1 == host { n += NF > 2 ? $3 : 1 } END { print n + 0 }'""",
    'echo "${NCPUS:-}"',
)

# Torque's node file has a line for each core. PBS_NUM_PPN knows only the first ppn= of nodes=.
CORES_ON_TORQUE = _first_count(
    f'grep -cxF "{_THIS_HOST}" "${{PBS_NODEFILE:-/dev/null}}"', 'echo "${PBS_NUM_PPN:-}"'
)

# Where Torque does not set the variable, its file has lines such as "node1-gpu2". If a cgroup
# hides the other GPUs, CUDA counts those that are left from 0.
GPUS_ON_TORQUE = f"""${{CUDA_VISIBLE_DEVICES:-$(awk -v start="{_THIS_HOST}-gpu" '
    index($0, start) == 1 {{ ids[n++] = substr($0, length(start) + 1) }}
    END {{
        while (n && ("nvidia-smi -L" | getline line) > 0) visible += line ~ /^GPU/
        for (i = 0; i < n; i++) printf "%s%s", (i ? "," : ""), (visible == n ? i : ids[i])
    }}' "${{PBS_GPUFILE:-/dev/null}}" 2>/dev/null || :)}}"""

# A bare pbsdsh starts a task for each line of the node file, of which a host has one for each
# chunk and each of mpiprocs. With -n, it starts one on the host of that line, counted from 0.
_ON_EACH_HOST = (
    "tasks=; trap 'kill $tasks 2>/dev/null; wait' TERM; "
    """for line in $(awk '!seen[$0]++ { print NR - 1 }' "$PBS_NODEFILE"); """
    'do pbsdsh -n "$line" -- "$@" & tasks="$tasks $!"; done; '
    'status=0; for task in $tasks; do wait "$task" || status=$?; done; exit "$status"'
)
ONCE_ON_EACH_HOST = shlex.join(["/bin/sh", "-c", _ON_EACH_HOST, "pbsdsh"])
