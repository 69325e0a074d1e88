"""The cores that a cluster held and kept busy over time, and their plot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# With more, neighbours are merged. So a month takes no more room than an hour.
_MOST_SAMPLES = 400


class Sample(NamedTuple):
    """The mean numbers of cores, from the sample before until this one."""

    seconds: float
    """Since the cluster was made."""
    cores_held: float
    cores_busy: float


class History:
    """Takes a sample every second or so, and keeps a bounded number that cover all of the time."""

    def __init__(self) -> None:
        self.samples: tuple[Sample, ...] = ()
        self._least_width = 0.0

    def add(self, sample: Sample) -> None:
        samples = list(self.samples)
        self._append(samples, sample)
        if len(samples) > _MOST_SAMPLES:
            self._least_width = 2 * sample.seconds / _MOST_SAMPLES
            fine, samples = samples, []
            for each in fine:
                self._append(samples, each)
        self.samples = tuple(samples)

    def _append(self, samples: list[Sample], new: Sample) -> None:
        """Or merge it into the last, if that is still too narrow."""
        start = samples[-2].seconds if len(samples) > 1 else 0
        if samples and samples[-1].seconds - start < self._least_width:
            last = samples.pop()
            weight = (last.seconds - start) / (new.seconds - start)
            held = weight * last.cores_held + (1 - weight) * new.cores_held
            busy = weight * last.cores_busy + (1 - weight) * new.cores_busy
            new = Sample(new.seconds, held, busy)
        samples.append(new)


@dataclass(frozen=True)
class Plot:
    """Two SVG polygons, in seconds across and cores up."""

    seconds: float
    most_cores: float
    held: str
    busy: str


def plot_of(samples: Sequence[Sample]) -> Plot | None:
    """None until a core has been held."""
    most = max((sample.cores_held for sample in samples), default=0)
    if not most:
        return None
    ends = [sample.seconds for sample in samples]
    held = _steps(ends, [sample.cores_held for sample in samples])
    return Plot(ends[-1], most, held, _steps(ends, [sample.cores_busy for sample in samples]))


def _steps(ends: Sequence[float], heights: Sequence[float]) -> str:
    corners = ["0,0"]
    for start, end, height in zip([0, *ends], ends, heights, strict=False):
        corners += [f"{start:.1f},{-height:.2f}", f"{end:.1f},{-height:.2f}"]
    return " ".join([*corners, f"{ends[-1]:.1f},0"])
