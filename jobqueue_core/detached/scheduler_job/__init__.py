"""The batch job that an owner runs in, and the jobs that follow it.

``monitor.py`` runs on the submitting host, and decides when one job is followed by the next. For
each job it has a `FollowedJob`, which asks for it with ``request.py`` and keeps what it learns in
``record.py``. The owner, inside the job, uses only ``clock.py`` and ``submitting.py``.
"""
