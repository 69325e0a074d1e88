"""Reads what a job asks for in all, by each scheduler's rules. It uses no code of the plugins."""

import re
import shlex
from typing import NamedTuple

UNLIMITED = float("inf")


class Totals(NamedTuple):
    """None is what the request leaves to the scheduler."""

    cores: object
    memory: object
    nodes: object
    time: object


class RefusedError(Exception):
    """The scheduler would not take this."""


def flags(text, prefix):
    """Each flag of the directives with its value, in order."""
    found = []
    for line in re.findall(rf"(?m)^{re.escape(prefix)} (.*)", text):
        for word in shlex.split(line):
            if word.startswith("--"):
                found.append(list(word.partition("=")[::2]))
            elif re.match(r"-[A-Za-z]", word):
                found.append([word, ""])
            else:
                found[-1][1] = f"{found[-1][1]} {word}".strip()
    return found


def size(text, bare=1):
    number, unit = re.fullmatch(r"([\d.]+) *([kmgt]?)b?", text.lower()).groups()
    return float(number) * (1024 ** " kmgt".index(unit) if unit else bare)


def seconds(text, *forms):
    """``forms`` give the seconds in each field, for each number of fields."""
    if text is None:
        return None
    if text.lower() in ("unlimited", "infinity") or not text.strip("0:"):
        return UNLIMITED
    days, _, clock = text.rpartition("-")
    fields = [int(field or 0) for field in clock.split(":")]
    form = (3600, 60, 1) if days or len(fields) == 3 else forms[len(fields) - 1]
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(fields, form, strict=False))


def slurm(text):
    short = {"-n": "--ntasks", "-c": "--cpus-per-task", "-N": "--nodes", "-t": "--time"}
    asked = {short.get(flag, flag): value for flag, value in flags(text, "#SBATCH")}
    if "--mem" in asked and "--mem-per-cpu" in asked:
        raise RefusedError
    nodes = int(asked.get("--nodes", 0))
    tasks = int(asked.get("--ntasks", 0)) or (nodes or 1) * int(asked.get("--ntasks-per-node", 1))
    cores = tasks * int(asked.get("--cpus-per-task", 1))
    nodes = 1 if tasks == 1 else min(nodes, tasks) or None
    memory = None
    if "--mem" in asked:
        memory = size(asked["--mem"], 2**20) * (nodes or 1)
    elif "--mem-per-cpu" in asked:
        memory = size(asked["--mem-per-cpu"], 2**20) * cores
    return Totals(cores, memory, nodes, seconds(asked.get("--time"), [60], [60, 1]))


def sge(text):
    given = flags(text, "#$")
    requests = ",".join(value for flag, value in given if flag == "-l")
    asked = dict(re.findall(r"(\w+)=([^,]+)", requests))
    environment, slots = dict(given).get("-pe", "smp 1").split()
    memory = {n: size(asked[n]) * int(slots) for n in ("h_vmem", "mem_free") if n in asked}
    nodes = 1 if environment == "smp" else None
    return Totals(int(slots), memory or None, nodes, seconds(asked.get("h_rt"), [1]))


def pbs(text):
    requests = ",".join(value for flag, value in flags(text, "#PBS") if flag == "-l")
    asked = dict(re.findall(r"(\w+)=([^,]+)", requests))
    if "select" in asked and asked.keys() & {"nodes", "ncpus", "mem"}:
        raise RefusedError
    count, *parts = (asked.get("select") or asked.get("nodes") or "1").split(":")
    each, nodes = dict(part.split("=") for part in parts), int(count)
    cores = int(asked.get("ncpus", 0)) or nodes * int(each.get("ncpus") or each.get("ppn") or 1)
    memory = size(each["mem"]) * nodes if "mem" in each else asked.get("mem") and size(asked["mem"])
    return Totals(cores, memory, nodes, seconds(asked.get("walltime"), [1], [60, 1]))


def lsf(text):
    """For a site whose unit is MB. Of a flag that is given twice, the last counts."""
    given = flags(text, "#BSUB")
    asked, wanted = dict(given), " ".join(value for flag, value in given if flag == "-R")
    cores = int(asked.get("-n", 1))
    tiles = re.findall(r"ptile=(\d+)", wanted)
    if tiles and "hosts=1" in wanted:
        raise RefusedError
    nodes = 1 if cores == 1 or "hosts=1" in wanted else None
    if tiles:
        nodes = -(-cores // int(tiles[0]))
    reserved = re.findall(r"rusage\[[^\]]*\bmem=(\w+)", wanted)
    amounts = {"limit": asked.get("-M"), "reserved": reserved[-1] if reserved else None}
    memory = {name: size(amount, 2**20) for name, amount in amounts.items() if amount}
    if asked.get("-W", "").count(":") > 1:
        raise RefusedError
    return Totals(cores, memory or None, nodes, seconds(asked.get("-W"), [60], [3600, 60]))


def htcondor(text):
    description = re.split(r"(?mi)^queue", text)[0]
    pairs = re.findall(r"(?m)^([\w.+]+) *= *(.*)", description)
    asked = {key.lower(): value for key, value in pairs}
    # Wherever it stands, request_cpus beats RequestCpus.
    asked |= {key.replace("_", ""): asked[key] for key in asked if key.startswith("request_")}

    def value_of(key):
        return re.sub(r"MY\.\w+", lambda name: asked[name[0].lower()], asked.get(key, ""))

    memory = value_of("requestmemory")
    if quotient := re.fullmatch(r"floor\((\d+) / (\d+)\)", memory):
        memory = str(int(quotient[1]) // int(quotient[2]))
    limit = re.search(r"\d+$", asked.get("+maxruntime") or asked.get("periodic_remove") or "")
    cores = int(value_of("requestcpus") or 1)
    return Totals(cores, size(memory, 2**20) if memory else None, 1, limit and int(limit[0]))


def oar(text):
    """Several -l are alternatives, so each total is a set."""
    shapes = []
    for request in re.findall(r"(?m)^#OAR -l (.*)", text):
        asked = dict(re.findall(r"(\w+)=([\d:]+)", request))
        nodes = asked.get("nodes") and int(asked["nodes"])
        cores = asked.get("core") and int(asked["core"]) * (nodes or 1)
        shapes.append((cores, nodes, seconds(asked.get("walltime"), [3600], [3600, 60])))
    properties = re.findall(r"(?m)^#OAR -p (.*)", text)
    each = re.search(r"memcore>=(\d+)", properties[-1]) if properties else None
    cores, nodes, time = (frozenset(shape[i] for shape in shapes) for i in range(3))
    return Totals(cores, each and int(each[1]), nodes, time)


READERS = {
    "slurm": slurm,
    "sge": sge,
    "pbs": pbs,
    "moab": pbs,
    "lsf": lsf,
    "htcondor": htcondor,
    "oar": oar,
}
