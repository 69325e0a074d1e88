"""Gathers a cluster's plugins and options, and checks them. What is wrong comes out here."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch import registry, transport
from jobqueue_core.batch.blueprint import Blueprint, Executor
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.errors import ConfigError
from jobqueue_core.model import Syntax
from jobqueue_core.options import old_names, sources
from jobqueue_core.options.sources import Layer

_INSPECTION_TIMEOUT = 10


def draw_up(
    scheduler: str,
    keywords: Mapping[str, Any],
    execute: Executor = transport.run,
    cluster_id: str | None = None,
) -> Blueprint:
    keywords = dict(keywords)
    extra = keywords.pop("plugins", None) or ()
    section = keywords.pop("config_name", None)
    scheduler, profiles = behind_profiles(scheduler)
    plugins = Plugins(scheduler, extra if isinstance(extra, list | tuple) else [extra])
    sections = [*(provider.name for provider in plugins.providers if provider.name), *profiles]
    sources.warn_of_strays(sections)
    configured = [sources.config_layer(name) for name in sections]
    if section and section not in sections:
        configured.append(sources.config_layer(section, required=True))

    syntax = plugins.call("directive_syntax", Syntax | None)
    translate = functools.partial(
        old_names.translate, key_value_directives=bool(syntax and not syntax.prefix)
    )
    configured = [translate(values, from_config=True) for values in configured]
    given = translate(sources.layer(keywords, ""), from_config=False)

    # A null in a section undoes the sections below it. A keyword of None does not.
    layers = [*configured, {name: each for name, each in given.items() if each.value is not None}]
    draft = Blueprint(plugins, layers, cluster_id or secrets.token_hex(4), execute)
    draft.schema.refuse_unknown(given)
    for values in configured:
        draft.schema.warn_of_unknown({k: v for k, v in values.items() if k != "extends"})
    blueprint = Blueprint(plugins, layers, draft.cluster_id, execute, _inspect_site(draft))
    blueprint.check()
    return blueprint


def behind_profiles(name: str) -> tuple[str, list[str]]:
    """The plugin behind a name, and the config sections that lead to it by ``extends``."""
    profiles: list[str] = []
    while (base := sources.config_layer(name).get("extends")) and name not in registry.installed():
        if name in profiles:
            raise ConfigError(f"The profile {name!r} in {base.origin} extends itself.")
        profiles.insert(0, name)
        name = str(base.value)
    return name, profiles


def _inspect_site(draft: Blueprint) -> Layer:
    run = functools.partial(draft.run, timeout=_INSPECTION_TIMEOUT)
    found: dict[str, Any] = {}
    for inspect in draft.plugins.each("inspect_site", Mapping | None, run):
        answer = inspect(job=draft.requested) or {}
        found |= {name: value for name, value in answer.items() if value is not None}
    return sources.layer(found, "the site")
