"""Tasks that declare nothing, on pools in the simulated world, moved by the pure decisions."""

import math
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from world import Site, World

from jobqueue_core.fleet import Estimate
from jobqueue_core.tasks.ladder import Run, after_crash, after_memory, after_walltime
from jobqueue_core.tasks.needs import NOTHING, Alone, Needs, Offer, at_once
from jobqueue_core.tasks.shares import Supply, shares_of

STEP, MOST_JOBS = 5, 2


@dataclass(eq=False)
class Task:
    memory: int
    seconds: int
    needs: Needs = NOTHING
    runs: int = 0
    deaths: int = 0
    outcome: str = ""
    began: float = 0


class Pool(World):
    """Each job has one worker. Its drain lasts until its tasks have ended or are given up."""

    def __init__(self, number, threads, memory, walltime, queue_wait):
        super().__init__(queue_wait, drain_time=math.inf, name=f"p{number}", walltime=walltime)
        self.offer, self.tasks, self.parks = Offer(str(number), threads, memory, walltime), {}, True

    def time_of(self, key):
        return self.fleet.time_of(key, self.now)

    def has_room(self, job, task):
        beside, time = self.tasks.setdefault(job.key, []), self.time_of(job.key)
        is_new = time.is_new or time.worked <= STEP
        return (
            not job.draining
            and len(beside) < at_once(task.needs, self.offer)
            and not any(each.needs.alone for each in beside)
            and (is_new or time.left >= task.needs.seconds)
        )

    def advance(self, offers):
        """Returns the tasks that are to run again."""
        again = []
        for job in self.running:
            tasks, time = self.tasks.pop(job.key, []), self.time_of(job.key)
            has_died = sum(task.memory for task in tasks) > self.offer.memory
            for task in tasks:
                seconds = self.now - task.began
                if has_died:
                    task.deaths += 1
                    company = Alone.WORKER if len(tasks) > 1 else Alone.NO
                    run = Run(offer=self.offer, company=company, deaths=task.deaths)
                    task.needs = after_memory(task.needs, run, offers)
                elif seconds >= task.seconds:
                    task.outcome = "finished"
                elif time.left <= 0:
                    run = Run(
                        offer=self.offer, seconds=seconds, had_whole_job=time.is_whole(seconds)
                    )
                    task.needs = after_walltime(task.needs, run, offers)
                else:
                    self.tasks.setdefault(job.key, []).append(task)
                    continue
                task.outcome = task.outcome or ("" if task.needs else "failed")
                again += [] if task.outcome else [task]
            if job.draining and job.key not in self.tasks:
                self._drained(job.key)
        return again


def run(pools, tasks):
    site, waiting, offers = Site(*pools), list(tasks), [pool.offer for pool in pools]
    while not all(task.outcome for task in tasks):
        assert pools[0].now < 100_000, f"They wait for ever: {waiting}"
        load = {}
        for task in (task for task in tasks if not task.outcome):
            count = load.get(task.needs, (0, 0))[0] + 1
            load[task.needs] = count, count * 100
        shares = shares_of(load, [Supply(each, MOST_JOBS, MOST_JOBS) for each in offers], 5)
        for pool in pools:
            idle = [job.key for job in pool.running if not pool.tasks.get(job.key)]
            jobs = math.ceil(shares[pool.offer.pool].workers)
            pool.fleet.adapt(Estimate(jobs=jobs, ceiling=MOST_JOBS, wait_count=2, idle_jobs=idle))
            for job in pool.running:
                for task in [task for task in waiting if not task.outcome]:
                    if pool.has_room(job, task):
                        waiting.remove(task)
                        task.began, task.runs = pool.now, task.runs + 1
                        pool.tasks[job.key].append(task)
        site.run(STEP, STEP)
        waiting[:0] = [task for pool in pools for task in pool.advance(offers)]


POOLS = st.tuples(
    st.integers(1, 4), st.sampled_from([2, 4, 8]), st.sampled_from([300, 1200]), st.integers(0, 60)
)
TASKS = st.tuples(st.sampled_from([1, 1, 2, 3, 6, 9]), st.sampled_from([10, 40, 220, 800, 2000]))


@settings(max_examples=60)
@given(st.lists(POOLS, min_size=1, max_size=3), st.lists(TASKS, min_size=1, max_size=12))
def test_every_task_that_fits_some_pool_finishes_and_every_other_fails_alone(shapes, sizes):
    pools = [Pool(number, *shape) for number, shape in enumerate(shapes)]
    tasks = [Task(*size) for size in sizes]
    run(pools, tasks)
    for task in tasks:
        fits = any(task.memory <= p.offer.memory and task.seconds < p.offer.walltime for p in pools)
        assert task.outcome == ("finished" if fits else "failed"), task
        assert task.runs <= 5 + len(pools)
    assert all(pool.most_alive <= MOST_JOBS for pool in pools)


def test_a_task_goes_to_the_next_larger_pool_and_not_to_the_largest():
    offers = [Offer("huge", memory=900), Offer("small", memory=10), Offer("large", memory=90)]
    needs = after_memory(NOTHING, Run(offer=offers[1]), offers)
    shares = shares_of({needs: (1, 1)}, [Supply(offer, 9, 9) for offer in offers], 5)
    assert {name: share.workers for name, share in shares.items()} == {
        "huge": 0,
        "small": 0,
        "large": 1,
    }


def test_a_crash_fails_a_task_only_once_it_was_alone():
    shared = Run(offer=Offer("a"), company=Alone.WORKER, deaths=4)
    assert after_crash(NOTHING, shared, allowed_failures=3).alone is Alone.WORKER
    assert after_crash(NOTHING, Run(offer=Offer("a"), deaths=4), allowed_failures=3) is None


def test_a_task_that_runs_in_a_dearer_pool_calls_for_no_job_in_a_cheaper_one():
    small, large = Supply(Offer("small", 1, 1), 9, 9), Supply(Offer("large", 1, 8), 9, 9)
    shares = shares_of({NOTHING: (3, 1e6)}, [small, large._replace(running={NOTHING: 1})], 5)
    assert (shares["small"].workers, shares["large"].workers) == (2, 0)


def test_tasks_that_were_too_many_for_a_large_worker_may_still_try_a_small_one():
    needs = Needs(share=8)
    assert [at_once(needs, Offer("", 4, memory)) for memory in (1, 8, 16)] == [1, 1, 2]
