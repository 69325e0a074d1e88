"""The parts of a campaign beside its tasks. Each is a pickle in the journal, under a name.

``datasets/<name>``   The name, its keys, and its value as Dask sends it
``plugins/<kind>/<name>``   A user's worker, nanny or scheduler plugin. Uploaded files are those too
``events/<name>``   The name of an ``Event`` that is set
``metadata/<key>``   A first key of ``Client.set_metadata``, and all that is under it
``targets``   The calls of ``scale`` and ``adapt`` that hold
"""

# Dask's protocol has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import cloudpickle

from jobqueue_core.detached.campaign.journal import Save

_STATEFUL = {"variable_set": "A Variable", "queue_create": "A Queue"}
# Dask sets this every second, and each new owner has its own.
_CLUSTERS_METADATA = "cluster-manager-info"


class Besides:
    """Saves only those that have changed, since a plugin may hold a whole folder."""

    def __init__(
        self,
        scheduler: Any,
        targets: Callable[[], object],
        cannot_save: Callable[[str], None],
        saved_soon: Callable[[], Awaitable[None]],
    ) -> None:
        self._scheduler, self._targets = scheduler, targets
        self._said: dict[str, object] = {}
        self._of_scheduler: dict[str, bytes] = {}
        self._metadata_changes: Counter[Any] = Counter()
        """By first key, since Dask changes what is under it in place."""
        handlers = scheduler.handlers

        def after(name: str, then: Callable[..., Any]) -> None:
            @functools.wraps(original := handlers[name])  # Dask reads its signature.
            async def handler(*args: Any, **message: Any) -> Any:
                answer = await _awaited(original(*args, **message))
                await _awaited(then(**message))
                return answer

            handlers[name] = handler

        for name in ("publish_put", "publish_delete"):
            after(name, lambda **_: saved_soon())
        after("register_scheduler_plugin", self._keep_scheduler_plugin)
        after("set_metadata", lambda keys, **_: self._metadata_changes.update(keys[:1]))
        for name, what in _STATEFUL.items():
            after(name, functools.partial(lambda what, **_: cannot_save(what), what))

    @property
    def has_changes(self) -> bool:
        return bool(self._changed(self._current()))

    @property
    def has_datasets(self) -> bool:
        return bool(self._scheduler.extensions["publish"].datasets)

    def start_over(self) -> None:
        self._said = {}

    def changes(self, save: Save) -> None:
        current = self._current()
        for name in self._changed(current):
            pickled = name in current and _pickled(name, current[name])
            save.index.setdefault("parts", {})[name] = save.attach(pickled) if pickled else None
        self._said = current

    async def restore(self, parts: dict[str, bytes]) -> None:
        """Before the tasks and datasets, since those may need the modules that were uploaded."""
        scheduler = self._scheduler
        for part, pickled in parts.items():
            if part.startswith("plugins/"):
                _, kind, name = part.split("/", 2)
                if kind == "scheduler":
                    await scheduler.register_scheduler_plugin(pickled, name, idempotent=False)
                    self._of_scheduler[name] = pickled
                else:
                    getattr(scheduler, f"{kind}_plugins")[name] = pickled
        for part, pickled in parts.items():
            if part.startswith("events/"):
                scheduler.handlers["event_set"](name=cloudpickle.loads(pickled))
            elif part.startswith("metadata/"):
                key, value = cloudpickle.loads(pickled)
                await scheduler.handlers["set_metadata"](keys=[key], value=value)

    def _keep_scheduler_plugin(self, plugin: bytes, name: str, **_: Any) -> None:
        self._of_scheduler[name] = plugin

    def _changed(self, current: dict[str, object]) -> list[str]:
        def is_same(name: str) -> bool:
            return self._said.get(name) == current.get(name)  # Equal at once if they are the same.

        return [name for name in current | self._said if not is_same(name)]

    def _current(self) -> dict[str, object]:
        scheduler = self._scheduler
        plugins = {
            "scheduler": {n: p for n, p in self._of_scheduler.items() if n in scheduler.plugins},
            "worker": scheduler.worker_plugins,
            "nanny": scheduler.nanny_plugins,
        }
        datasets = scheduler.extensions["publish"].datasets
        events, metadata = scheduler.extensions["events"]._events, scheduler.task_metadata
        for key in self._metadata_changes.keys() - metadata.keys():  # It went with its task.
            del self._metadata_changes[key]
        return {
            **{
                f"plugins/{kind}/{name}": plugin
                for kind, registered in plugins.items()
                for name, plugin in registered.items()
                if not name.startswith("jobqueue-") and name != "shuffle"
            },
            **{f"datasets/{name!r}": (name, each) for name, each in datasets.items()},
            **{f"events/{name!r}": name for name, event in events.items() if event.is_set()},
            **{
                f"metadata/{key!r}": (changes, key, metadata[key])
                for key, changes in self._metadata_changes.items()
                if key != _CLUSTERS_METADATA
            },
            "targets": self._targets(),
        }


def as_plain(value: Any) -> Any:
    """What the Dask scheduler passes on unopened, in Python's own types."""
    from distributed.protocol.serialize import Serialized

    if isinstance(value, Serialized):
        return "serialized", value.header, [bytes(frame) for frame in value.frames]
    return "plain", value


def from_plain(plain: Any) -> Any:
    from distributed.protocol.serialize import Serialized

    return Serialized(*plain[1:]) if plain[0] == "serialized" else plain[1]


def _pickled(name: str, value: Any) -> bytes:
    if name.startswith("datasets/"):
        value = value[0], list(value[1]["keys"]), as_plain(value[1]["data"])
    elif name.startswith("metadata/"):
        value = value[1:]
    return bytes(value) if name.startswith("plugins/") else bytes(cloudpickle.dumps(value))


async def _awaited(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer
