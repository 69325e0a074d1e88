"""Coverage-guided fuzzing of what we store and send: ``fuzz_stored.py [-max_total_time=300]``.

It needs ``pip install atheris``. Each input damages a sound file or message. That must give a value
or our own error, within 10 s and 1 GiB, and must leave the sound files beside it as they were.
"""

import asyncio
import contextlib
import functools
import json
import logging
import os
import shutil
import struct
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import atheris
from click.testing import CliRunner
from distributed.security import Security

with atheris.instrument_imports(include=["jobqueue_core"]):
    from jobqueue_core import JobqueueError
    from jobqueue_core.cli.main import main
    from jobqueue_core.costs.store import find_report
    from jobqueue_core.detached.campaign import journal
    from jobqueue_core.detached.link import Link
    from jobqueue_core.detached.service import PROTOCOL, Service
    from jobqueue_core.plugins import registry
    from jobqueue_core.recovery.ledger import Ledger
    from jobqueue_core.results.in_workers import records, shuffling

registry.installed = functools.cache(registry.installed)
STORED = Path(__file__).parents[1] / "tests/stored"
ODD = [None, True, -1, 0, 1e308, 10**400, float("nan"), float("inf"), "", "\0\ud800", [], [[]], {}]


class Damage:
    """What one input does to a sound file: to its bytes, or to one of the values in its JSON."""

    def __init__(self, data):
        self.kind, self.choice, self.place = struct.unpack("<BBH", data[:4].ljust(4, b"\0"))
        self.text = data[4:]

    def to_bytes(self, sound):
        at = self.place % len(sound)
        if self.choice == 255:
            return sound[:at] + (self.text * 50_000 if self.kind % 2 else b"")
        return sound[:at] + self.text + sound[at + self.choice :]

    def to_value(self, sound):
        root = [json.loads(json.dumps(sound))]
        places = list(places_in(root))
        container, key = places[self.place % len(places)]
        try:
            container[key] = json.loads(self.text)
        except (ValueError, RecursionError):
            container[key] = ODD[self.choice % len(ODD)]
        if self.choice > 230 and container is not root:
            del container[key]
        return root[0]

    def to_json(self, sound):
        if self.kind % 4:
            return json.dumps(self.to_value(json.loads(sound))).encode()
        return self.to_bytes(sound)


def places_in(container):
    for key in container if isinstance(container, dict) else range(min(len(container), 4)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from places_in(container[key])


def ledger(damage, state):
    sound = STORED / "ledgers/1/f1000001"
    found = Ledger(shutil.copytree(sound, state / "ledger" / sound.name))
    path = sorted(found.path.iterdir())[damage.kind // 4 % 2]
    path.write_bytes(damage.to_json(path.read_bytes()))
    with contextlib.suppress(JobqueueError):
        assert len(found.entries()) == 2
        found.owner()
        found.request()
    assert len(os.listdir(found.path)) == len(os.listdir(sound))


def report(damage, state):
    folder = shutil.copytree(STORED / "reports/1", state / "reports")
    (sound,) = folder.iterdir()
    (folder / "damaged.json").write_bytes(damage.to_json(sound.read_bytes()))
    assert find_report(sound.stem)
    sound.unlink()
    with contextlib.suppress(JobqueueError):
        find_report(None)._repr_html_()
    for flags in ([], ["--json"]):
        CliRunner().invoke(main, ["report", *flags], catch_exceptions=False)


def store(damage, state):
    files, values = records.Files(str(state), b"secret"), [b"first", b"second" * 9]
    sizes = [records.size_of([value]) for value in values]
    offsets = [24, 24 + sizes[0], 24 + sum(sizes)]
    labelled = [(f"file slot {slot}", [value]) for slot, value in enumerate(values)]
    with mock.patch("os.fsync"):
        files.write_records("file", 0, labelled, head=struct.pack("<3Q", *offsets))
    (state / "file").write_bytes(damage.to_bytes((state / "file").read_bytes()))
    for slot, value in enumerate(values):
        with contextlib.suppress(records.DamagedError):
            reader = SimpleNamespace(_files=files)
            assert shuffling.FileShuffles._read(reader, slot, "file", offsets[-1]) == value


def campaign(damage, state):
    """Also with a right hash on a wrong index, which no accident would give."""
    sound, path = STORED / "campaigns/1/campaign.journal", state / "journal"
    with sound.open("rb") as file:
        content = [file.readline()]
        for number, save in enumerate(journal._saves_in(file)):
            if number == damage.kind // 4 % 3 and isinstance(
                new := damage.to_value(save.index), dict
            ):
                save.index = new
            content += journal._framed(save)
    path.touch(0o600)
    path.write_bytes(b"".join(content) if damage.kind % 4 else damage.to_bytes(sound.read_bytes()))
    with contextlib.suppress(JobqueueError):
        journal.read(path)
    assert path.exists()


def comm_with(*messages):
    return mock.Mock(read=mock.AsyncMock(side_effect=[*messages, OSError]), write=mock.AsyncMock())


def news(damage, state):
    """Whatever an owner sends, a handle's calls do not wait for ever."""
    sound = {
        "info": {"id": "one", "workers": {}},
        "messages": [[1, 30, "text"]],
        "reply": {"id": 0, "outcome": "", "warnings": []},
        "failure": "",
    }
    link = Link("name", "tls://127.0.0.1:1", Security())
    link._comm = comm_with(damage.to_value(sound))
    asyncio.run(link._follow())
    assert link.why_closed


def request(damage, state):
    """Whatever a handle sends, the owner forgets it afterwards, and does not end."""
    served = mock.MagicMock(**{"cluster.scheduler_info": {"id": "one", "workers": {}}})
    service = Service(mock.MagicMock(), mock.Mock(), served)
    sound = [{"id": 0, "call": "text"}, {"cancel": 0}][damage.kind % 2]
    asyncio.run(service._attend(comm_with(damage.to_value(sound)), PROTOCOL))
    assert (service._peers, service.is_shut_down) == (set(), False)


TARGETS = [ledger, report, store, campaign, news, request]


def one_input(data):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        (state := Path(folder, "jobqueue")).mkdir()
        TARGETS[sum(data[:1]) % len(TARGETS)](Damage(data[1:]), state)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    limits = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=64", "-len_control=0"]
    atheris.Setup(
        [sys.argv[0], "-max_total_time=300", "-seed=1", *limits, *sys.argv[1:]], one_input
    )
    atheris.Fuzz()
