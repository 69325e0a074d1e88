"""Measures every contender in turn, and prints the medians. Start it through ``benchmarks/run``."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
US, PEER, TUNED = "jobqueue", "dask-jobqueue", "dask-jobqueue, tuned"
PLAIN = "jobqueue, tcp"
RUNS = {
    "queue": [("contender.py", "queue", who) for who in (US, PEER, "floor")],
    "start": [("contender.py", "start", who) for who in (US, PEER, TUNED)],
    "single": [("contender.py", "single", who) for who in (US, PEER, TUNED)],
    "opens": [("contender.py", "opens", who) for who in (US, PEER, TUNED)],
    "transfer": [("contender.py", "transfer", who) for who in (US, PLAIN, PEER, TUNED)],
    "shrink": [("large.py", "shrink", who, jobs) for jobs in ("20", "200") for who in (US, PEER)],
    "held": [("large.py", "held", who) for who in (US, PEER)],
    "terminal": [("large.py", "terminal", who) for who in (US, PEER)],
    "simulated": [
        *(("simulated.py", "queue", n, a) for a in ("true", "false") for n in ("1000", "10000")),
        ("simulated.py", "churn"),
    ],
}
PANELS = {
    "submit": "Queue 500 jobs (s)",
    "close": "Close with 500 queued (s)",
    "start": "Start 32 workers (s)",
    "memory": "Memory of 32 workers (MiB)",
}


def measure(works, repeats):
    samples = defaultdict(lambda: defaultdict(list))
    for work in works:
        for _ in range(repeats):
            for program, *arguments in RUNS[work]:
                output = subprocess.check_output([sys.executable, HERE / program, *arguments])
                who = " ".join(arguments if program == "simulated.py" else arguments[1:])
                print(work, who, output.decode().strip(), file=sys.stderr)
                for figure, value in json.loads(output).items():
                    samples[work, figure][who].append(value)
    return samples


def plot(samples, path):
    from matplotlib import pyplot

    shown = {figure: rows for (work, figure), rows in samples.items() if work in ("queue", "start")}
    picture, panels = pyplot.subplots(2, 2, figsize=(9, 4.2), layout="constrained")
    for panel, (figure, title) in zip(panels.flat, PANELS.items(), strict=True):
        medians = {who: statistics.median(values) for who, values in shown[figure].items()}
        colours = ["#2166ac" if who.startswith(US) else "#999999" for who in medians]
        bars = panel.barh(list(medians), list(medians.values()), color=colours)
        panel.bar_label(
            bars, [f"{v:,.0f}" if v > 99 else f"{v:.3g}" for v in medians.values()], padding=3
        )
        panel.set(title=title, xticks=[])
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    picture.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="|".join(RUNS), default=list(RUNS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="needs queue and start")
    options = parser.parse_args()
    samples = measure(options.works, options.repeats)
    for (work, figure), rows in samples.items():
        for who, values in rows.items():
            spread = f"({min(values):.4g} to {max(values):.4g})"
            print(f"{work:10} {figure:11} {who:22} {statistics.median(values):9.4g}  {spread}")
    if options.plot:
        plot(samples, options.plot)
