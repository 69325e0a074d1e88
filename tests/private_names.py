"""Every `Feature` of the core, by the name of its constant."""

import pkgutil
import re
from pathlib import Path

import jobqueue_core

CORE = Path(jobqueue_core.__file__).parent
FEATURES = {
    name: pkgutil.resolve_name(
        f"{'.'.join(path.relative_to(CORE.parent).with_suffix('').parts)}:{name}"
    )
    for path in CORE.rglob("*.py")
    for name in re.findall(r"(?m)^(\w+) = Feature\(", path.read_text())
}
