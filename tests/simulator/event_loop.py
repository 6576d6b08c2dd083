"""An asyncio event loop on which a seed decides the time and the order of everything.

Of the callbacks that are ready, any may run next. That is more than asyncio's own loop allows, so code that is right
here does not depend on how many turns a wake-up takes. Timers fire on a coarse grid, so that many fall together.
"""

import asyncio
import heapq
import itertools
import math

GRID_SECONDS = 0.25


class SeededLoop(asyncio.AbstractEventLoop):
    def __init__(self, rng):
        self._rng = rng
        self._now = 0.0
        self._ready, self._timers, self._order = [], [], itertools.count()
        self._tasks, self._errors = [], []

    def run(self, main, *, until, after_each):
        """Raises the first error of any callback, and that of a task which nobody asked for its result."""
        asyncio.events._set_running_loop(self)
        try:
            task = self.create_task(main)
            while not task.done():
                assert self._now < until, "the cluster never comes to rest"
                self._run_one()
                after_each()
                if self._errors:
                    raise self._errors[0]
            task.result()
            for each in self._tasks:
                assert each.done(), f"{each.get_coro().__qualname__} outlives the server"
                if each._log_traceback:
                    each.result()
        finally:
            self._cancel_tasks()
            asyncio.events._set_running_loop(None)

    def _cancel_tasks(self):
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            while self._ready:
                self._run_one()

    def _run_one(self):
        ready, timers = self._ready, self._timers
        if not ready:
            self._now = timers[0][0]
            while timers and timers[0][0] == self._now:
                ready.append(heapq.heappop(timers)[2])
        handle = ready.pop(self._rng.randrange(len(ready)))
        if not handle.cancelled():
            handle._run()

    # What asyncio asks of a loop

    def time(self):
        return self._now

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._ready.append(handle)
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        on_grid = max(self._now, math.ceil(when / GRID_SECONDS) * GRID_SECONDS)
        heapq.heappush(self._timers, (on_grid, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def run_in_executor(self, executor, function, *arguments):
        """As in a thread pool, work that is cancelled before a thread takes it is never done."""
        future = self.create_future()

        def work():
            if future.cancelled():
                return
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

        self.call_later(self._rng.choice((0, 0, 1)), work)
        return future

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks.append(task)
        return task

    def call_exception_handler(self, context):
        self._errors.append(context.get("exception") or AssertionError(context["message"]))

    def get_debug(self):
        return False

    def is_closed(self):
        return False
