"""The settings behind a fleet's decisions."""

from __future__ import annotations

from dataclasses import dataclass

MAX_JOBS = 100_000


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What one fleet is like. Most fields are the options of the same name, in seconds."""

    workers_per_job: int = 1
    cores_per_job: int = 1
    """What the directives ask for, on all nodes together."""
    gpus_per_job: int = 0
    nodes_per_job: int = 1
    max_array_size: int = 1
    max_queued_jobs: int | None = None
    can_poll: bool = True
    """Whether the plugin has ``query_status``."""
    can_search: bool = True
    """Whether the plugin has ``find_submission``."""
    can_ask_history: bool = False
    """Whether the plugin has ``query_history``."""
    can_exclude: bool = False
    """Whether ``excluded_nodes`` changes what is submitted."""
    can_shorten: bool = False
    """Whether a submission can ask for a shorter walltime than the others."""
    poll_interval: float = 10
    startup_timeout: float = 600
    close_timeout: float = 30
    walltime: float | None = None
    """What the final directives ask for, which need not be the option."""
    replace: bool = True
    drain: bool = True
    drain_margin: float | None = None
    drain_stagger: float | None = None
    idle_limit: float = 12 * 3600
    request: str = ""
    """What a job asks for, in words for a message."""
