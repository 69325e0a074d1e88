"""One scheduler's chain of plugins: checked when loaded, and named when it goes wrong."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pluggy

from jobqueue_core import hookspecs
from jobqueue_core.batch import registry
from jobqueue_core.batch.registry import Provider
from jobqueue_core.errors import JobqueueError, PluginError, suggest
from jobqueue_core.model import Command, Result

Runner = Callable[[Command], Result]


class Plugins:
    """A named plugin, what it extends, and any objects on top. One manager for each cluster."""

    def __init__(self, name: str, extra: Sequence[object] = ()) -> None:
        self.name = name
        self.providers = _chain(name) + [_passed_in(plugin) for plugin in extra]
        self._manager = _manager_of(self.providers)
        missing = [hook for hook in hookspecs.REQUIRED if not self.has(hook)]
        if missing:
            label = next(p.label for p in self.providers if p.name == name)
            raise PluginError(f"{label} lacks the required hook {' and '.join(missing)}.")

    def has(self, hook: str) -> bool:
        return any(not impl.wrapper for impl in getattr(self._manager.hook, hook).get_hookimpls())

    def call(
        self, hook: str, expect: Any = object, run: Runner | None = None, **values: Any
    ) -> Any:
        """The first answer to ``hook``, which must be an instance of ``expect``."""
        caller = getattr(self._manager.hook, hook)
        with self._blaming(hook, [impl.plugin for impl in caller.get_hookimpls()]):
            return _checked(converse(caller(**values), run), expect)

    def each(
        self, hook: str, expect: Any, run: Runner | None = None
    ) -> Iterator[Callable[..., Any]]:
        """A function for every implementation of ``hook``, the base's first."""
        for impl in getattr(self._manager.hook, hook).get_hookimpls():

            def call(impl: pluggy.HookImpl = impl, /, **values: Any) -> Any:
                with self._blaming(hook, [impl.plugin]):
                    answer = impl.function(*(values[name] for name in impl.argnames))
                    return _checked(converse(answer, run), expect)

            yield call

    def detected(self, run: Runner) -> bool:
        own = self.providers[-1].plugin
        impls = self._manager.hook.detect.get_hookimpls()
        with self._blaming("detect", [own]):
            return any(converse(impl.function(), run) for impl in impls if impl.plugin is own)

    @contextlib.contextmanager
    def _blaming(self, hook: str, plugins: Sequence[object]) -> Iterator[None]:
        try:
            yield
        except (JobqueueError, Warning):
            raise
        except Exception as error:
            labels = [p.label for p in self.providers if any(p.plugin is q for q in plugins)]
            raise PluginError(
                f"{' or '.join(reversed(labels))} failed in {hook}: {type(error).__name__}: {error}"
            ) from error


def converse(answer: Any, run: Runner | None) -> Any:
    """Run the commands that a hook yields, and return its answer."""
    if not isinstance(answer, Generator) or run is None:
        return answer
    try:
        command = next(answer)
        while True:
            command = answer.send(run(_checked(command, Command)))
    except StopIteration as stop:
        return stop.value


def _checked(answer: Any, expect: Any) -> Any:
    if not isinstance(answer, expect):
        raise TypeError(f"it gave {answer!r}, not a {getattr(expect, '__name__', expect)}")
    return answer


def _passed_in(plugin: object) -> Provider:
    plugin = plugin() if isinstance(plugin, type) else plugin
    return Provider(plugin, f"The plugin {getattr(plugin, '__name__', type(plugin).__name__)}")


def _chain(name: str) -> list[Provider]:
    chain = [registry.load(name)]
    while True:
        child = chain[0]
        manager = _manager_of([child])
        try:
            base = manager.hook.extends()
            if base is None:
                return chain
            if any(base == provider.name for provider in chain):
                raise PluginError(f"That leads back to {base!r}, in a circle.")
            chain.insert(0, registry.load(base))
        except Exception as error:
            raise PluginError(f"{child.label} cannot extend its base. {error}") from error


def _manager_of(providers: Sequence[Provider]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("jobqueue")
    manager.add_hookspecs(hookspecs)
    hooks = list(vars(manager.hook))
    for place, provider in enumerate(providers):
        try:
            for name in dir(provider.plugin):
                _check_hook(manager, provider.plugin, name, hooks)
            manager.register(provider.plugin, f"{provider.name}-{place}")
        except (ValueError, pluggy.PluginValidationError) as error:
            raise PluginError(f"{provider.label} is broken: {error}") from error
    return manager


def _check_hook(manager: pluggy.PluginManager, plugin: object, name: str, hooks: list[str]) -> None:
    """Catch the slips that pluggy lets through, or reports late."""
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
