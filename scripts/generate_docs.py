"""Rewrites the generated parts of the docs from the code. A test checks that they are current."""

import importlib
import re
from datetime import timedelta
from pathlib import Path

from jobqueue_core.batch import registry
from jobqueue_core.options.fields import fields_of
from jobqueue_core.options.schema import GROUPS

ROOT = Path(__file__).parents[1]


def table(title, fields):
    def default(value):
        value = f"{value.total_seconds():g}s" if isinstance(value, timedelta) else value
        return "" if value in (None, (), {}) else f"`{value}`"

    rows = [f"| `{f.name}` | {default(f.default)} | {f.help} |" for f in fields if f.help]
    head = [f"## {title}", "", "| Option | Default | Meaning |", "|---|---|---|"]
    return "\n".join([*head, *rows, ""]) if rows else ""


def own_options(package):
    for name, (entry, *_) in registry.installed().items():
        if entry.module.split(".")[0] == package:
            declare = getattr(importlib.import_module(entry.module), "declare_options", None)
            yield table(f"Options of `{name}`", fields_of(declare()) if declare else [])


def pages():
    parts = {ROOT / "docs/options.md": [table(g.__doc__, fields_of(g)) for g in GROUPS]}
    parts |= {path: own_options(path.parent.name) for path in ROOT.glob("plugins/*/README.md")}
    for path, tables in parts.items():
        before, after = re.split(
            r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", path.read_text()
        )
        yield path, before + "\n".join(filter(None, tables)) + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
