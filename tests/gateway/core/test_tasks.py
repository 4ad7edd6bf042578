import asyncio
from itertools import islice

from callgate_gateway.core.tasks import BackgroundTasks, reconnect_delays


async def test_a_task_is_kept_until_it_ends():
    tasks, done = BackgroundTasks(), asyncio.Event()
    task = tasks.spawn(done.wait())
    assert tasks == {task}
    done.set()
    await tasks.wait()
    assert task.result() and not tasks


async def test_closing_lets_quick_work_finish_and_cancels_the_rest():
    tasks = BackgroundTasks()
    quick, endless = tasks.spawn(asyncio.sleep(0, "done")), tasks.spawn(asyncio.Event().wait())
    await tasks.close(grace_seconds=0.01)
    assert quick.result() == "done" and endless.cancelled() and not tasks


def test_reconnect_delays_double_up_to_a_ceiling_with_jitter():
    delays = list(islice(reconnect_delays(1, 8), 6))
    assert all(most / 2 <= delay <= most for delay, most in zip(delays, [1, 2, 4, 8, 8, 8], strict=True))
    assert len(set(delays)) == 6
