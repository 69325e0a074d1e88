"""What a detached cluster saves, so that a new owner can go on from there.

A *campaign* is the published datasets and ``fire_and_forget`` tasks, the graph behind them, its
stored results and learned needs, the workers' plugins, the targets and what was spent.
``campaign.py`` appends each change to a journal, whose format ``journal.py`` describes. Every new
owner starts from that journal by one path, ``restoring.py``, however the old one ended.
``remains.py`` is for the times between.
"""
