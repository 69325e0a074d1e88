"""Coverage-guided fuzzing of our parsers: ``fuzz.py [-max_total_time=300] [-seed=1]``.

It needs ``pip install atheris``. Any text must give a value or our own error.
"""

import ast
import contextlib
import functools
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[1]
PACKAGES = ["jobqueue_core", *(path.name for path in ROOT.glob("plugins/jobqueue_*"))]

with atheris.instrument_imports(include=PACKAGES):
    from jobqueue_core import CommandError, ConfigError, Result
    from jobqueue_core.plugins import registry
    from jobqueue_core.plugins.chain import Plugins
    from jobqueue_core.testing import Bench

    registry.installed = functools.cache(registry.installed)  # Most of the cost of a Bench.
    BENCHES = {name: Bench(name) for name in registry.installed()}

OPTIONS = {
    name: sorted(Plugins(name).schema().fields.keys() - {"submit_host"})  # It would run ssh.
    for name in BENCHES
}


def answers(scheduler, text, number):
    """What a scheduler prints, in answer to each kind of command."""
    bench, (first, _, second) = BENCHES[scheduler], text.partition("\0")
    results = [Result(number % 2, first, second), Result(0, second), Result(0, first)]
    outcomes = [bench.submit(*results, jobs=1 + number // 2 % 2), bench.find(*results)]
    outcomes.append(bench.cancel(["1"], *results))
    messages = [outcome.message for outcome in outcomes]
    try:
        bench.status(["1", "2", "15", "1.0", "1[]"], Result(number % 2, first), *results[1:])
    except CommandError as error:
        messages.append(str(error))
    assert not [message for message in messages if message.startswith("The plugin")], messages
    assert not [message for message in messages if "\nThe plugin '" in message], messages


def site(scheduler, text, number):
    with contextlib.suppress(ConfigError):
        Bench(scheduler, site={"": text}, cores=2, memory="2GiB")


def option(scheduler, text, number):
    name = OPTIONS[scheduler][number % len(OPTIONS[scheduler])]
    with contextlib.suppress(ConfigError):
        assert Bench(scheduler, **{name: text}).script


def directive(scheduler, text, number):
    with contextlib.suppress(ConfigError):
        assert Bench(scheduler, job_extra_directives=text.split("\n"), memory="2GiB").script


# Answers are cheap to try, and have the most code behind them.
TARGETS = [site, option, directive, *[answers] * 4]


def one_input(data):
    target, scheduler, number = data[:3].ljust(3, b"\0")
    text = data[3:].decode(errors="replace")
    TARGETS[target % len(TARGETS)](list(BENCHES)[scheduler % len(BENCHES)], text, number)


def texts_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def seeds():
    """Every string in a plugin's tests and samples, for each of its schedulers."""
    for place, (entry, *_) in enumerate(registry.installed().values()):
        texts = set()
        for path in ROOT.glob(f"plugins/{entry.module.partition('.')[0]}/tests/*.*"):
            if path.suffix == ".py":
                nodes = ast.walk(ast.parse(path.read_text()))
                texts.update(texts_in([n.value for n in nodes if isinstance(n, ast.Constant)]))
            else:
                lines = path.read_text().splitlines() if path.suffix == ".jsonl" else None
                texts.update(texts_in(list(map(json.loads, lines or [path.read_text()]))))
        for number, text in enumerate(sorted(texts)):
            slow = (site, option, directive)[number % 3]
            for target in (answers, slow):
                yield bytes([TARGETS.index(target), place, number % 128 * 2]) + text.encode()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = state
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        flags = ["-max_total_time=300", "-seed=1", "-timeout=10", *sys.argv[1:]]
        atheris.Setup([sys.argv[0], *flags, corpus], one_input)
        atheris.Fuzz()
