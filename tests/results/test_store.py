"""The store by itself, under any order of writes, releases, kills and read errors."""

import asyncio
import errno
import math
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from jobqueue_core.results.in_workers import records
from jobqueue_core.results.in_workers.records import DamagedError, Files, Patience, unpacked
from jobqueue_core.results.in_workers.writing import OWN_FILE_FROM, write_results
from jobqueue_core.results.store import Store
from jobqueue_core.testing import wait_until

KEYS, WORKERS = st.integers(0, 5), st.sampled_from("ab")
LIMIT = 4 * OWN_FILE_FROM


class FailingFiles(Files):
    """It tears one write."""

    def write(self, name, offset, parts):
        super().write(name, offset, [b"".join(parts)[:50]])
        raise OSError(errno.EDQUOT, "Disk quota exceeded")


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store = Store(self.folder, LIMIT, print)
        self.values, self.serial, self.writes, self.damaged = {}, 0, {}, set()

    def settle(self):
        self.store._disk.submit(int).result()

    @rule(key=KEYS, size=st.sampled_from([0, 10, 400_000, OWN_FILE_FROM]))
    def compute(self, key, size):
        self.store.drop(key)
        self.serial += 1
        self.values[key] = (self.serial, bytes(size))

    @rule(key=KEYS)
    def release(self, key):
        self.store.drop(key)
        self.values.pop(key, None)

    @rule(worker=WORKERS, keys=st.sets(KEYS, min_size=1))
    def ask(self, worker, keys):
        store = self.store
        keys = sorted(keys & self.values.keys() - store.place_of.keys())
        keys = [key for key in keys if not store.is_arriving(key)]
        if keys and worker not in self.writes:
            values = [(self.values[key], math.inf) for key in keys]
            self.writes[worker] = store.begin(worker, keys, 100, store.room()), values

    @rule(worker=WORKERS, fate=st.sampled_from(["answers", "answers", "is killed", "has no room"]))
    def answer(self, worker, fate):
        if worker in self.writes:
            write, values = self.writes.pop(worker)
            kind = FailingFiles if fate == "has no room" else Files
            files = kind(str(self.folder), self.store.files.secret)
            outcomes = zip(write.keys, write_results(files, values, **write.terms), strict=True)
            self.store.finish(write, None if fate == "is killed" else outcomes)

    @rule(key=KEYS, how=st.sampled_from(["delete", "cut", "change"]))
    def damage(self, key, how):
        place = self.store.place_of.get(key)
        if place and (path := self.folder / place.name).exists():
            self.damaged.add(place.name)
            if how == "delete":
                path.unlink()
            elif how == "cut":
                os.truncate(path, place.offset + place.size - 1)
            else:
                self.store.files.write(place.name, place.offset + 9, [b"changed"])

    @invariant()
    def each_value_is_right_or_known_to_be_lost(self):
        for key, place in list(self.store.place_of.items()):
            try:
                value = unpacked(self.store.files.read_result(*place))
            except (FileNotFoundError, DamagedError):
                value = None
                self.store.drop(key)
            assert value == self.values[key] or (value is None and place.name in self.damaged)

    def teardown(self):
        for worker in list(self.writes):
            self.answer(worker, "answers")
        for key in list(self.values):
            self.release(key)
        self.settle()
        assert (list(self.folder.iterdir()), self.store.used) == ([], 0)
        self.store.close()


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=100, stateful_step_count=40)


def test_a_record_of_somebody_else_or_for_another_place_is_not_unpickled(tmp_path):
    ours, theirs = Files(str(tmp_path), b"ours"), Files(str(tmp_path), b"theirs")
    terms = {"prefix": "r", "offset": 0, "room": math.inf}
    ((_, *place),) = write_results(theirs, [(1, math.inf)], shared="a", **terms)
    with pytest.raises(DamagedError):
        ours.read_result(*place)
    write_results(ours, [(2, math.inf)], shared="b", **terms)
    (tmp_path / "b").rename(tmp_path / "a")
    with pytest.raises(DamagedError):
        ours.read_result(*place)


def test_a_read_that_hangs_is_given_up_with_its_cause(monkeypatch):
    monkeypatch.setattr(records, "_PATIENCE", 0.01)
    with pytest.raises(OSError, match="does not answer"):
        asyncio.run(Patience().read(asyncio.Event().wait, 0))


@pytest.mark.parametrize(("limit", "insurance"), [(None, 2 * 2**30), (5 * 2**30, 5 * 2**30)])
def test_room_is_half_of_the_disk_and_less_for_insurance_in_the_home(
    tmp_path, monkeypatch, limit, insurance
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("os.statvfs", lambda _: os.statvfs_result([2**30] * 2 + [100] * 8))
    store = Store(tmp_path / "parked", limit, print)
    store.review()
    store._disk.submit(int).result()
    assert (store.room(), store.room(for_insurance=True)) == (limit or 50 * 2**30, insurance)
    store.close()


def test_a_file_is_gone_for_good_only_from_a_folder_that_is_there(tmp_path):
    for folder, is_final in (tmp_path, True), (tmp_path / "unmounted", False):
        with pytest.raises(OSError, match=r"No such file|folder is missing") as raised:
            Files(str(folder), b"").read("a", 0, 1)
        assert records.is_final(raised.value) == is_final


def test_a_late_write_is_removed_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("jobqueue_core.results.store._BETWEEN_SWEEPS", 0)
    monkeypatch.setattr("jobqueue_core.results.store._BETWEEN_LOOKS", 0)
    store = Store(tmp_path, None, print, b"secret")
    given_up, under_way = (store.begin(name, [name], 1, 9) for name in "ab")
    store.finish(given_up, None)
    earlier = Store(tmp_path, None, print, b"secret")
    kept = {store.new_file(), f"{under_way.terms['prefix']}-0", earlier.new_file(), "notes"}
    for name in {*kept, given_up.terms["shared"], f"{given_up.terms['prefix']}-7"}:
        (tmp_path / name).touch()
    wait_until(lambda: store.review() or {path.name for path in tmp_path.iterdir()} == kept)
    store.close()
    earlier.close()
