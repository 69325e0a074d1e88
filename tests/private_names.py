"""Every `Feature` of the core, by the name of its constant."""

import pkgutil
import re
from pathlib import Path

import jobqueue_core

CORE = Path(jobqueue_core.__file__).parent
FEATURES = {
    name: pkgutil.resolve_name(f"jobqueue_core.{path.parent.name}.{path.stem}:{name}")
    for path in CORE.glob("*/*.py")
    for name in re.findall(r"(?m)^(\w+) = Feature\(", path.read_text())
}
