"""What a task needs, what a worker offers, and whether the one fits the other."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask.utils import format_bytes

MEMORY, CORES = "MEMORY", "CORES"
# Ten tasks that each need 0.1 fit into 1.
_ROUNDING = 1 + 1e-9


class Alone(enum.IntEnum):
    """What a task must have to itself."""

    NO = 0
    WORKER = 1
    JOB = 2


class Needs(NamedTuple):
    """The first two are declared. The others are learned."""

    resources: tuple[tuple[str, float], ...] = ()
    places: frozenset[str] = frozenset()
    """The workers or hosts that it is restricted to."""
    memory: int = 0
    """Bytes of its worker's limit. The user may have given ``MEMORY`` another meaning."""
    share: int = 0
    """Bytes that it counts for beside other tasks. Alone, it may fit into less."""
    walltime: float = 0
    """Its pool's must be longer."""
    seconds: float = 0
    """What its job must have left, unless that has only just started."""
    alone: Alone = Alone.NO
    held: bool = False
    """It runs nowhere until it is known why its last worker died."""
    for_inputs: int = 0
    """The least limit of its worker. Tasks may share their inputs, so this is not added up."""

    @property
    def is_plain(self) -> bool:
        """Whether Dask can place it by itself."""
        return not (self.resources or any(self[2:]))

    @property
    def declared(self) -> Needs:
        return Needs(self.resources, self.places)

    @property
    def learned(self) -> Needs:
        return self._replace(resources=(), places=frozenset())

    def to_save(self) -> dict[str, float]:
        """What was learned, for another Dask scheduler. All of its jobs will be new."""
        amounts = {"memory": self.memory, "share": self.share, "walltime": self.walltime}
        return {name: n for name, n in (amounts | {"alone": int(self.alone)}).items() if n}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> Needs:
        return Needs(
            memory=int(saved.get("memory", 0)),
            share=int(saved.get("share", 0)),
            walltime=float(saved.get("walltime", 0)),
            alone=Alone(saved.get("alone", 0)),
        )

    def memory_in(self, offer: Offer) -> float:
        return max(self.memory, min(self.share, offer.memory))


NOTHING = Needs()


@dataclass(frozen=True)
class Offer:
    """What one worker has. Infinity stands for what is not yet known."""

    pool: str
    threads: int = 1
    memory: float = math.inf
    walltime: float = math.inf
    resources: Mapping[str, float] = field(default_factory=dict)
    may_have_more: bool = False
    """No worker has been seen, and something that we cannot read may give it resources."""

    @property
    def is_special(self) -> bool:
        """Whether it has a resource, such as a GPU, that not every worker has."""
        return bool(self.resources.keys() - {MEMORY, CORES})

    def __str__(self) -> str:
        return amounts_in_words(self.resources)


def at_once(needs: Needs, offer: Offer) -> int:
    """How many such tasks one such worker can run. It leaves out places and the time left."""
    if needs.walltime >= offer.walltime or needs.for_inputs > offer.memory:
        return 0
    most: float = 1 if needs.alone else offer.threads
    if memory := needs.memory_in(offer):
        most = min(most, offer.memory / memory)
    for name, amount in needs.resources:
        has = offer.resources.get(name, amount if offer.may_have_more else -math.inf)
        if has < amount or math.isinf(amount):
            return 0
        if amount > 0:
            most = min(most, has / amount * _ROUNDING)
    return int(most)


def fits_beside(needs: Needs, others: Collection[Needs], offer: Offer, times: int = 1) -> bool:
    """Whether the memory and resources are enough for all, or would be ``times`` over."""
    memory = needs.memory_in(offer)
    if memory and memory + sum(each.memory_in(offer) for each in others) > offer.memory:
        return False
    for name, amount in needs.resources:
        taken = sum(n for each in others for its_name, n in each.resources if its_name == name)
        if taken + amount > times * offer.resources[name] * _ROUNDING:
            return False
    return True


def is_dearer(one: Offer, other: Offer) -> bool:
    """Whether a task that fits both would leave more of ``one`` unused."""
    if one.is_special != other.is_special:
        return one.is_special
    return math.inf > one.memory / one.threads > other.memory / other.threads * _ROUNDING


def amounts_in_words(resources: Mapping[str, float]) -> str:
    def in_words(name: str, amount: float) -> str:
        if math.isinf(amount):
            return f"{name} not yet known"
        size = f" ({format_bytes(int(amount))})" if name == MEMORY and amount >= 2**20 else ""
        return f"{name}={amount:.12g}{size}"

    return ", ".join(in_words(*each) for each in sorted(resources.items()))
