"""Gathers what the user has said about a cluster, in keywords and in the Dask config."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jobqueue_core.errors import ConfigError, suggest
from jobqueue_core.options import old_names, sources
from jobqueue_core.options.schema import ClusterOptions
from jobqueue_core.options.sources import Config, Layer
from jobqueue_core.plugins.chain import Plugins
from jobqueue_core.plugins.detection import behind_profiles


class UserOptions:
    """Layers of values, each of which overrides those before it. Unknown names are caught here."""

    def __init__(self, scheduler: str, keywords: Mapping[str, Any], config: Config) -> None:
        self._config, self._keywords = config, dict(keywords)
        extra = self._keywords.pop("plugins", None) or ()
        self.passed_plugins = extra if isinstance(extra, list | tuple) else [extra]
        config_name = self._keywords.pop("config_name", None)
        sources.refuse_if_huge(self._keywords, "The options")
        self.scheduler, profiles = behind_profiles(scheduler, config)

        plugins = self.load_plugins()
        self.schema, self._syntax = plugins.schema(), plugins.syntax()
        self._sections = [*(each.name for each in plugins.providers if each.name), *profiles]
        config.warn_of_strays(self._sections)
        configured = [config.layer(name) for name in self._sections]
        if config_name and config_name not in self._sections:
            configured.append(config.layer(config_name, required=True))
            self._sections.append(config_name)

        self._layers = [self._translated(values, from_config=True) for values in configured]
        for values in self._layers:
            self.schema.warn_of_unknown({k: v for k, v in values.items() if k != "extends"})
        # A misspelt keyword is refused even if its value is None.
        names_only = sources.layer(dict.fromkeys(self._keywords), "")
        self.schema.refuse_unknown(self._translated(names_only))
        self._layers.append(self._translated(sources.layer(without_none(self._keywords), "")))

    def load_plugins(self) -> Plugins:
        """A new chain each time, since a plugin that is a class may keep state for its pool."""
        return Plugins(self.scheduler, self.passed_plugins)

    def layers(self, pool: str | None = None) -> list[Layer]:
        """The cluster's, and on top of them those of one pool."""
        if not pool:
            return self._layers
        return [*self._layers, self._of_one_kind(self._pool_layer(pool), f"the pool {pool!r}")]

    def core_value(self, name: str) -> Any:
        """One option, checked. The others may make sense only on another host."""
        given = {key: each for values in self._layers for key, each in values.items()}.get(name)
        if given is None or given.value in (None, ""):
            given = self.schema.default_of(name)
        return self.schema.check(name, given)

    @property
    def detaches(self) -> bool:
        detach = self.core_value("detach")
        if detach is None:
            return self.core_value("scheduler_job") is not None
        if not detach and self.core_value("scheduler_job") and "scheduler_job" in self._layers[-1]:
            raise ConfigError("scheduler_job does not go with detach=False.")
        return bool(detach)

    def scheduler_job_layer(self) -> Layer | None:
        """What overrides the cluster's options for the job that it runs in, if there is one."""
        own = self.core_value("scheduler_job")
        if own is None:
            return None
        if "scheduler_job" in self._layers[-1] or not self._sections_with("scheduler_job"):
            values = sources.layer(without_none(own), "scheduler_job")
        else:
            values = self._config.layer(self._sections_with("scheduler_job")[-1], "scheduler_job")
        return self._of_one_kind(values, "scheduler_job")

    def flattened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """One config section and keywords, which say the same in a process with other files."""
        *configured, keywords = map(self._known_values, self._layers)
        section = {name: value for values in configured for name, value in values.items()}
        nested: dict[str, Any] = {}
        if pools := self.core_value("pools"):
            nested["pools"] = {n: self._known_values(self.layers(n)[-1]) for n in map(str, pools)}
        if (scheduler_job := self.scheduler_job_layer()) is not None:
            nested["scheduler_job"] = self._known_values(scheduler_job)
        for name, value in nested.items():
            (keywords if name in keywords else section)[name] = value
        return section, keywords | {"plugins": self.passed_plugins}

    def _known_values(self, values: Layer) -> dict[str, Any]:
        return {name: each.value for name, each in values.items() if name in self.schema.fields}

    def _of_one_kind(self, values: Layer, whose: str) -> Layer:
        """The options of one kind of job, among which those of the whole cluster have no place."""
        values = self._translated(values)
        self.schema.refuse_unknown(values)
        for field in dataclasses.fields(ClusterOptions):
            name = field.name
            if name in values and name != "n_workers":
                raise ConfigError(f"{name} belongs to the whole cluster, not to {whose}.")
        return values

    def _sections_with(self, option: str) -> list[str]:
        return [name for name in self._sections if option in self._config.layer(name)]

    def _pool_layer(self, pool: str) -> Layer:
        sections = self._sections_with("pools")
        if sections and not self._keywords.get("pools"):
            return self._config.layer(sections[-1], "pools", pool, required=True)
        pools = self.core_value("pools")
        own = {str(name): values or {} for name, values in pools.items()}.get(pool)
        if not isinstance(own, Mapping):
            hint = "" if own else suggest(pool, map(str, pools))
            raise ConfigError(f"pools must map {pool!r} to a mapping of options.{hint}")
        return sources.layer(without_none(own), f"the pool {pool!r}")

    def _translated(self, values: Layer, *, from_config: bool = False) -> Layer:
        key_value = self._syntax is not None and not self._syntax.prefix
        return old_names.translate(values, from_config=from_config, key_value_directives=key_value)


def without_none(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A null in a config section undoes the sections below it. A keyword of None does not."""
    return {name: value for name, value in keywords.items() if value is not None}
