"""Fills the HTML templates, which lie in their subjects' folders. Every value is escaped."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import jinja2

from jobqueue_core.views import text


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    folders = {path.parent for path in Path(__file__).parents[1].glob("*/templates/*.html")}
    loader = jinja2.FileSystemLoader(sorted(folders))
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters |= {"duration": text.duration, "hours": text.hours, "size": text.size}
    # All are read at once, since an upgrade may replace the files while a cluster runs.
    for name in loader.list_templates():
        environment.get_template(name)
    environment.auto_reload = False
    return environment
