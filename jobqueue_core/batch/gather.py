"""Gathers a cluster's plugins and options, and checks them. What is wrong comes out here."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from jobqueue_core.batch import allocation, registry, transport
from jobqueue_core.batch.blueprint import Blueprint, Executor, schema_of
from jobqueue_core.batch.detection import default_scheduler
from jobqueue_core.batch.plugins import Plugins
from jobqueue_core.batch.remote import Ssh
from jobqueue_core.errors import ConfigError
from jobqueue_core.model import Syntax
from jobqueue_core.options import old_names, sources
from jobqueue_core.options.schema import ClusterOptions
from jobqueue_core.options.settings import DEFAULT
from jobqueue_core.options.sources import Layer

_INSPECTION_TIMEOUT = 10


def draw_up_pools(scheduler: str | None, keywords: Mapping[str, Any]) -> dict[str, Blueprint]:
    """A blueprint for each pool of a cluster, by name."""
    scheduler = scheduler or default_scheduler()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each pool gives its own.
        draft = _draft(scheduler, keywords, transport.run, None, None)[0]
        options = draft.settings.cluster
        if options.in_allocation:
            if options.pools:
                raise ConfigError("pools cannot be combined with in_allocation.")
            # What the job holds beats the config, which describes other jobs.
            filled = draw_up(scheduler, {**allocation.granted(draft), **_given(keywords)})
    if options.in_allocation:
        return {"default": draw_up("local", allocation.as_local(filled, keywords))}
    names = list(map(str, options.pools))
    return {name: draw_up(scheduler, keywords, pool=name) for name in names} or {
        "default": draw_up(scheduler, keywords)
    }


def draw_up(
    scheduler: str,
    keywords: Mapping[str, Any],
    execute: Executor = transport.run,
    cluster_id: str | None = None,
    pool: str | None = None,
) -> Blueprint:
    draft, layers = _draft(scheduler, keywords, execute, cluster_id, pool)
    blueprint = Blueprint(draft.plugins, layers, draft.cluster_id, execute, _inspect_site(draft))
    blueprint.check()
    return blueprint


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A null in a section undoes the sections below it. A keyword of None does not."""
    return {name: value for name, value in keywords.items() if value is not None}


def _draft(
    scheduler: str,
    keywords: Mapping[str, Any],
    execute: Executor,
    cluster_id: str | None,
    pool: str | None,
) -> tuple[Blueprint, list[Layer]]:
    """The options as the user gave them, before the site has been asked."""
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
        sections.append(section)

    syntax = plugins.call("directive_syntax", Syntax | None)
    translate = functools.partial(
        old_names.translate, key_value_directives=bool(syntax and not syntax.prefix)
    )
    schema = schema_of(plugins)
    layers: list[Layer] = [translate(values, from_config=True) for values in configured]
    for values in layers:
        schema.warn_of_unknown({k: v for k, v in values.items() if k != "extends"})
    schema.refuse_unknown(translate(sources.layer(dict.fromkeys(keywords), ""), from_config=False))
    layers.append(translate(sources.layer(_given(keywords), ""), from_config=False))
    if pool:
        layers.append(translate(_pool_layer(pool, keywords, sections), from_config=False))
        schema.refuse_unknown(layers[-1])
    return Blueprint(plugins, layers, cluster_id or secrets.token_hex(4), execute), layers


def _pool_layer(pool: str, keywords: Mapping[str, Any], sections: list[str]) -> Layer:
    if keywords.get("pools"):
        own = {str(name): values or {} for name, values in keywords["pools"].items()}.get(pool)
        if not isinstance(own, Mapping):
            raise ConfigError(f"pools must map {pool!r} to a mapping of options.")
        values = sources.layer(_given(own), f"the pool {pool!r}")
    else:
        section = next((s for s in reversed(sections) if "pools" in sources.config_layer(s)), "")
        values = sources.config_layer(section, "pools", pool, required=True)
    for field in dataclasses.fields(ClusterOptions):
        if field.name in values and field.name != "n_workers":
            raise ConfigError(
                f"{field.name} belongs to the whole cluster, not to the pool {pool!r}."
            )
    return values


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
    if draft.requested.gpus > 1:
        found["cores"] = draft.requested.gpus  # One for each GPU's worker.
    unset = draft.settings.origins["cores"].origin.startswith(DEFAULT)
    job = dataclasses.replace(draft.requested, **found) if unset else draft.requested
    commands = draft.settings.commands
    if commands.submit_host:
        found["shared_temp_directory"] = Ssh(commands.submit_host).state_home() / "clusters"
    for inspect in draft.plugins.each("inspect_site", Mapping | None, run):
        answer = inspect(job=job) or {}
        found |= {name: value for name, value in answer.items() if value is not None}
    return sources.layer(found, "the site")
