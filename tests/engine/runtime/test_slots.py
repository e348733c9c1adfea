import anyio

from roma_engine.runtime.limits.slots import Slots


async def order_of(size, wishes):
    slots, order = Slots(size), []

    async def use(run, rank):
        free = await slots.take(run, rank, size)
        order.append((run, rank))
        await anyio.lowlevel.checkpoint()
        free()

    async with anyio.create_task_group() as tasks:
        for wish in wishes:
            tasks.start_soon(use, *wish)
    return order


async def test_the_longest_chain_goes_first():
    assert await order_of(1, [("a", 0), ("a", 2), ("a", 1)]) == [("a", 2), ("a", 1), ("a", 0)]


async def test_a_small_run_does_not_wait_behind_a_large_one():
    order = await order_of(2, [("large", 5)] * 50 + [("small", 0)])
    assert order.index(("small", 0)) < 3


async def test_a_cancelled_wait_leaks_no_slot():
    slots = Slots(1)
    free = await slots.take("a", 0, 1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(slots.take, "b", 0, 1)
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    free()
    with anyio.fail_after(5):
        assert await slots.take("c", 0, 1)
