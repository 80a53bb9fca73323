import threading

import pytest

from agspec_adapters.http.fair_queue import FairQueue, Job
from harness import eventually


def test_a_small_job_passes_other_sessions_backlogs_and_each_session_keeps_its_order():
    queue, gate, started, done = FairQueue(1, 10**6, "test"), threading.Event(), threading.Event(), []
    queue.put("first", Job(lambda: started.set() or gate.wait(30), 1, 1))
    assert started.wait(30)
    for number in range(50):
        for session in "ab":
            queue.put(session, Job(lambda job=(session, number): done.append(job), 5000, 5000))
    queue.put("small", Job(lambda: done.append(("small", 0)), 45, 45))
    assert not queue.put("a", Job(lambda: done.append("too much"), 200_000, 0))
    gate.set()
    eventually(lambda: len(done) == 101)
    assert done == [("small", 0), *((session, number) for number in range(50) for session in "ab")]


@pytest.mark.parametrize("size", [0, 10_000])
def test_new_sessions_cannot_fill_it_without_limit(size):
    queue = FairQueue(0, 10**5, "test")
    taken = [queue.put(str(number), Job(print, size, 0)) for number in range(200)]
    assert 5 < sum(taken) <= 10**5 / max(size, 1000)
