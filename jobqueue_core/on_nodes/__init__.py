"""What runs in every worker, and what sends it there.

A node may have Dask and not jobqueue, or another Python. So our code travels as text, and imports
nothing of ours: as a file in the job's folder (`write_programs`), or as a plugin that each worker
gets as it joins (`run_on_nodes`). Other subjects send their own code in the second way.
"""

from jobqueue_core.on_nodes.preparation import prepare_for_workers, write_programs
from jobqueue_core.on_nodes.shipping import add_nanny_plugin, add_worker_plugin, run_on_nodes
from jobqueue_core.on_nodes.users_code import SAME_ENVIRONMENT
from jobqueue_core.on_nodes.versions import differences_in

__all__ = [
    "SAME_ENVIRONMENT",
    "add_nanny_plugin",
    "add_worker_plugin",
    "differences_in",
    "prepare_for_workers",
    "run_on_nodes",
    "write_programs",
]
