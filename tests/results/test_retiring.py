"""Many jobs that leave together cost Dask a few calls, each of a bounded size."""

import asyncio

from jobqueue_core.results.retiring import Retiring


class Scheduler:
    """Its first call never ends, as with a frozen worker."""

    def __init__(self):
        self.calls = []

    async def retire_workers(self, addresses, **options):
        self.calls.append(addresses)
        if len(self.calls) == 1:
            await asyncio.Event().wait()


def test_jobs_retire_in_batches_and_one_that_hangs_does_not_hold_up_the_rest():
    async def retire(scheduler):
        retiring = Retiring(scheduler)
        batches = [retiring.copy_from([f"worker{n}"], 50, seconds_left=1) for n in range(180)]
        await asyncio.wait_for(batches[-1].ended, 60)
        return sum(batch.ended.done() for batch in batches)

    scheduler = Scheduler()
    assert asyncio.run(retire(scheduler)) == 160
    assert [len(call) for call in scheduler.calls] == [20] * 9
    assert len({address for call in scheduler.calls for address in call}) == 180
