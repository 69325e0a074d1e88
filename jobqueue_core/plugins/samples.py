"""What a scheduler was seen to print: written by the recorder, read by the conformance kit."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobqueue_core.model import Command, Result

Answer = Result | str
"""Text stands for a command that printed it and succeeded."""


def as_result(answer: Answer) -> Result:
    return Result(0, answer) if isinstance(answer, str) else answer


@dataclass(frozen=True, kw_only=True)
class Samples:
    """Sequences hold one answer for each command that the hook runs."""

    job_id: str
    accepted: Answer
    """The submit command, as it made the job ``job_id``."""
    refused: Answer | None = None
    """The submit command, refusing a job."""
    array: Answer | Sequence[Answer] | None = None
    """The submit command, as it made an array of two, and then any that `parse_job_id` runs."""
    alive: Sequence[Answer] = ()
    """The status commands, while the job waited or ran."""
    gone: Sequence[Answer] = ()
    """The status commands, after it had ended. They may list it as ended, or not at all."""
    cancel_gone: Answer | None = None
    """The cancel command, after it had ended."""
    outage: Answer | None = None
    """Any command, while the scheduler was down."""
    site: Mapping[str, Answer] = field(default_factory=dict)
    """The commands of `inspect_site`, and those that `submit_command` yields, by command line."""
    found: Sequence[Answer] = ()
    """The commands of `find_submission`, while the job waited or ran."""
    tag: str = "00000000-1"
    """The ``job.tag`` at the end of that job's name."""
    array_tag: str = "00000000-1"
    """That of the array, if `parse_job_id` looks at names."""

    @classmethod
    def load(cls, path: str | Path, **more: Any) -> Samples:
        """What ``jobqueue record`` wrote, and ``more`` that it cannot, such as ``outage``."""

        def revive(value: dict[str, Any]) -> Any:
            if "returncode" not in value:
                return value
            command = Command(value["argv"]) if value["argv"] else None
            return Result(value["returncode"], value["stdout"], value["stderr"], command)

        return cls(**json.loads(Path(path).read_bytes(), object_hook=revive) | more)

    def to_json(self) -> str:
        def plain(result: Result) -> dict[str, Any]:
            argv = list(map(str, result.command.argv)) if result.command else []
            said = {"stdout": result.stdout, "stderr": result.stderr}
            return {"argv": argv, "returncode": result.returncode, **said}

        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return json.dumps({k: v for k, v in values.items() if v}, default=plain, indent=1) + "\n"
