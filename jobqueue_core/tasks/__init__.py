"""What a cluster's tasks need, which pool gets them, and who is to blame when they do not finish.

A task's `Needs` are what it declares, and what its failures have shown. A pool's `Offer` is what
one of its workers has. One function, ``at_once``, compares the two. Adapting, placing, retrying and
the warning for a task that nothing can run all go by it.

A task with needs waits in the Dask scheduler until a worker has room for it, and so is still there
when more workers join. When a worker dies, the tasks that it ran are held until the cause is known.
``ladder.py`` then decides: a task runs alone, moves to a larger or longer pool, or fails.

``needs.py``, ``ladder.py`` and ``shares.py`` are pure. `Tasks` holds the parts that follow Dask.
"""

from jobqueue_core.tasks.blame import likely_running
from jobqueue_core.tasks.deaths import Death
from jobqueue_core.tasks.lessons import Lessons, Outgrown
from jobqueue_core.tasks.needs import Needs, Offer, at_once
from jobqueue_core.tasks.scattering import mark_own_timeouts
from jobqueue_core.tasks.shares import Share, Supply, shares_of
from jobqueue_core.tasks.tasks import Tasks
from jobqueue_core.tasks.walking import walk
from jobqueue_core.tasks.workload import Workload, clients_have_heard, stimulus

__all__ = [
    "Death",
    "Lessons",
    "Needs",
    "Offer",
    "Outgrown",
    "Share",
    "Supply",
    "Tasks",
    "Workload",
    "at_once",
    "clients_have_heard",
    "likely_running",
    "mark_own_timeouts",
    "shares_of",
    "stimulus",
    "walk",
]
