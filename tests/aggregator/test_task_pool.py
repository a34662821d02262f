import pytest
import ray

from headrace import HeadraceError, SampleTimeoutError, TaskPool

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_the_bound_holds_for_each_worker_and_a_yield_frees_a_slot():
    pool = TaskPool(max_in_flight_per_worker=2)
    for worker in "aab":
        pool.add(worker, ray.put(worker))
    with pytest.raises(HeadraceError, match="max_in_flight_per_worker=2"):
        pool.add("a", ray.put(0))
    assert next(pool.completed())[0] == "a"
    pool.add("a", ray.put(0))
    assert pool.count == 3


def test_stopping_anywhere_repeats_and_loses_nothing():
    pool = TaskPool()
    for number in range(7):
        pool.add("a", ray.put(number))
    seen = [next(pool.completed()), next(pool.completed_prefetch()), *pool.completed_prefetch(max_yield=2)]
    assert pool.count == 3
    assert [ray.get(ref) for _, ref in [*seen, *pool.completed()]] == list(range(7))
    assert list(pool.completed_prefetch(blocking_wait=True)) == []


def test_an_unfinished_request_holds_up_no_other_and_goes_with_its_worker():
    pool, never = TaskPool(), ray.remote(num_cpus=0, resources={"nowhere": 1})(lambda: 0).remote()
    pool.add("slow", never)
    pool.add("fast", ray.put(1))
    assert [worker for worker, _ in pool.completed_prefetch(blocking_wait=True)] == ["fast"]
    with pytest.raises(SampleTimeoutError, match="slow"):
        list(pool.completed(blocking_wait=True, timeout=0.05))
    pool.reset_workers(["fast"])
    assert pool.count == 0
    ray.cancel(never)
