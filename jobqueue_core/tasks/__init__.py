"""What a cluster's tasks need, and who is to blame when they do not finish.

`Workload` reads what waits and runs, which adapting and waiting go by, and fails the tasks that
can never finish. When a worker dies, `Blame` counts that against its tasks only if the site did not
cause it. `Walltimes` ends work that no job lasts long enough for. `Tasks` holds all three.
"""

from jobqueue_core.tasks.tasks import Tasks
from jobqueue_core.tasks.workload import Load, Workload, clients_have_heard, stimulus

__all__ = ["Load", "Tasks", "Workload", "clients_have_heard", "stimulus"]
