"""Loads a plugin with all that it extends, and catches mistakes in how its hooks are written."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import pluggy

from jobqueue_core import hookspecs
from jobqueue_core.errors import PluginError, suggest
from jobqueue_core.plugins import registry
from jobqueue_core.plugins.registry import Provider


def with_bases(name: str) -> list[Provider]:
    """The installed plugin of this name, after those that it extends."""
    chain = [registry.load(name)]
    while True:
        child = chain[0]
        manager = manager_of([child])
        try:
            base = manager.hook.extends()
            if base is None:
                return chain
            if any(base == provider.name for provider in chain):
                raise PluginError(f"That leads back to {base!r}, in a circle.")
            chain.insert(0, registry.load(base))
        except Exception as error:
            raise PluginError(f"{child.label} cannot extend its base. {error}") from error


def passed_in(plugin: object) -> Provider:
    """An object or class that the user gave as ``plugins=``."""
    plugin = plugin() if isinstance(plugin, type) else plugin
    return Provider(plugin, f"The plugin {getattr(plugin, '__name__', type(plugin).__name__)}")


def manager_of(providers: Sequence[Provider]) -> pluggy.PluginManager:
    """Each plugin is registered under its place in ``providers``."""
    manager = pluggy.PluginManager("jobqueue")
    manager.add_hookspecs(hookspecs)
    hooks = list(vars(manager.hook))
    for place, provider in enumerate(providers):
        try:
            for name in dir(provider.plugin):
                _check_hook(manager, provider.plugin, name, hooks)
            manager.register(provider.plugin, str(place))
        except (ValueError, pluggy.PluginValidationError) as error:
            raise PluginError(f"{provider.label} is broken: {error}") from error
    return manager


def _check_hook(manager: pluggy.PluginManager, plugin: object, name: str, hooks: list[str]) -> None:
    """Catch the mistakes that pluggy lets through, or reports late."""
    function = getattr(plugin, name, None)
    if not inspect.isroutine(function):
        return
    marks = manager.parse_hookimpl_opts(plugin, name)
    if marks is None:
        if name in hooks:
            raise ValueError(f"{name} lacks the @hookimpl decorator.")
        return
    hook = marks.get("specname") or name
    if hook not in hooks and not marks.get("optionalhook"):
        raise ValueError(f"there is no hook named {hook!r}.{suggest(hook, hooks)}")
    if hook in hookspecs.ASKED_OF_EACH and (marks.get("wrapper") or marks.get("hookwrapper")):
        raise ValueError(f"{name} cannot be a wrapper: each plugin's own {hook} is called.")
    if inspect.iscoroutinefunction(function):
        raise ValueError(f"{name} is async, but hooks are plain functions or generators.")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
            raise ValueError(
                f"{name}'s parameter {parameter.name} is keyword-only or has a default."
            )
