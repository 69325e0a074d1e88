"""What plugin authors test with. It needs ``jobqueue-core[testing]``."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{n}" for n in ("conformance", "granted", "live", "options"))
)

from jobqueue_core.plugins.samples import Samples  # noqa: E402
from jobqueue_core.testing.bench import Bench, Outcome  # noqa: E402
from jobqueue_core.testing.conformance import Conformance  # noqa: E402
from jobqueue_core.testing.live import LiveSuite  # noqa: E402
from jobqueue_core.testing.live_site import wait_until  # noqa: E402

__all__ = [
    "Bench",
    "Conformance",
    "LiveSuite",
    "Outcome",
    "Samples",
    "wait_until",
]
