"""Carries out the ladder's step for a task, and tells the user of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Literal

from dask.utils import format_bytes
from distributed.scheduler import TaskState

from jobqueue_core.errors import abbreviated
from jobqueue_core.tasks.ladder import Run
from jobqueue_core.tasks.lessons import Lessons, Outgrown
from jobqueue_core.tasks.needs import Needs, Offer, at_once
from jobqueue_core.tasks.offers import Offers
from jobqueue_core.tasks.workload import Workload

What = Literal["memory", "walltime"]
Step = Callable[[Needs, Run, Collection[Offer]], Needs | None]


class Moves:
    """Each message is given once for a kind of task. The report counts them all."""

    def __init__(
        self,
        workload: Workload,
        lessons: Lessons,
        offers: Offers,
        warn: Callable[[str], None],
        on_outgrown: Callable[[Outgrown], None],
    ) -> None:
        self._workload, self._lessons, self._offers = workload, lessons, offers
        self._warn, self._on_outgrown = warn, on_outgrown
        self._told: set[tuple[str, ...]] = set()
        self._to_fail: dict[TaskState, Exception] = {}

    def next_step(self, ts: TaskState, step: Step, run: Run) -> Needs | None:
        """What others of its kind needed is only a guess, for which it must not fail."""
        lessons, offers = self._lessons, self._offers_for(ts)
        return step(lessons.needs_of(ts), run, offers) or step(lessons.proven(ts), run, offers)

    def go_on(self, ts: TaskState, needs: Needs, what: What, offer: Offer) -> bool:
        """Returns whether that takes it out of the pool with this ``offer``."""
        self._lessons.learn(ts, needs._replace(held=False))
        able = [each for each in self._offers_for(ts) if at_once(needs, each)]
        if at_once(needs, offer) or not able:
            return False
        self._lessons.moved(ts, what)
        self._on_outgrown(Outgrown(ts.prefix.name, what, getattr(offer, what), has_moved=True))
        pool = min(able, key=lambda each: getattr(each, what)).pool
        self.say_once(
            ts,
            f"{what} {pool}",
            f"Task {abbreviated(ts.key)} needs more than {_limit(what, offer)}, so it moves to "
            f"pool {pool!r}. So will others like it.",
        )
        return True

    def advice(self, ts: TaskState, what: What, offer: Offer) -> str:
        """For a task that no pool in use can take."""
        self._on_outgrown(Outgrown(ts.prefix.name, what, getattr(offer, what), has_moved=False))
        needs, limit = self._lessons.needs_of(ts), getattr(offer, what)
        for pool in () if needs.places else self._offers.pools:
            its = self._offers.of_pool(pool)
            if getattr(its, what) > limit and at_once(needs, its) and not pool.can_be_asked:
                words = f"Pool {pool.name!r} has more {what}, but gets no jobs."
                return f"{words} Scale or adapt it by itself."
        if what == "walltime":
            value = f'"{math.ceil(4 * limit / 60)}m"' if math.isfinite(limit) else "..."
            return (
                f'Raise walltime=, or add and adapt a pool such as "long": {{"walltime": {value}}}.'
            )
        value = f'"{math.ceil(4 * limit / 2**30)}GiB"' if math.isfinite(limit) else "..."
        pool_to_add = f'"large": {{"memory": {value}, "processes": 1}}'
        return f"Raise memory=, lower processes=, or add and adapt a pool such as {pool_to_add}."

    def fail(self, ts: TaskState, error: Exception) -> None:
        """It is held until then, since Dask cannot fail one that waits for its inputs."""
        self._lessons.learn(ts, self._lessons.learned(ts)._replace(held=True))
        self._to_fail[ts] = error
        self.say_once(ts, f"failed {type(error)}", str(error))
        self.review()

    def review(self) -> None:
        for ts, error in list(self._to_fail.items()):
            if ts.state != "waiting":
                del self._to_fail[ts]
                if ts.state in ("no-worker", "processing"):
                    self._workload.fail(ts, error)
                elif ts.state != "forgotten":
                    self._lessons.learn(ts, self._lessons.learned(ts)._replace(held=False))

    def say_once(self, ts: TaskState, topic: str, message: str) -> None:
        if (ts.prefix.name, topic) not in self._told:
            self._told.add((ts.prefix.name, topic))
            self._warn(message)

    def _offers_for(self, ts: TaskState) -> list[Offer]:
        """A task that the user has restricted to certain workers cannot move."""
        is_by_a_shuffle = (ts.annotations or {}).get("shuffle_original_restrictions", ()) is None
        is_restricted = self._lessons.needs_of(ts).places and not is_by_a_shuffle
        return [] if is_restricted or self._lessons.is_tied(ts) else self._offers.in_use()


def _limit(what: What, offer: Offer) -> str:
    if what == "memory":
        return f"the {format_bytes(int(offer.memory))} of a worker in pool {offer.pool!r}"
    return f"the walltime of pool {offer.pool!r}"
