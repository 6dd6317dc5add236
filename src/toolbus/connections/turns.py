"""A server's limit on calls in flight, and the bounded queue behind it."""

import asyncio
from collections import deque

from toolbus.protocol.errors import Unavailable


class Turns:
    """A semaphore whose usual case costs no coroutine: `if not turns.take(): await turns.wait(...)`."""

    def __init__(self, limit: int, queue: int) -> None:
        self._limit, self._queue = limit, queue
        self.active = self.queued = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    def take(self) -> bool:
        if free := self.active < self._limit:
            self.active += 1
        return free

    async def wait(self, patience: float) -> None:
        if self.queued >= self._queue:
            raise self._busy()
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self.queued += 1
        try:
            async with asyncio.timeout(patience):
                await turn
        except (TimeoutError, asyncio.CancelledError) as error:
            if not turn.cancelled():  # It was handed over at that very moment.
                self.give_back()
            raise self._busy() if isinstance(error, TimeoutError) else error from None
        finally:
            self.queued -= 1

    def give_back(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                return turn.set_result(None)
        self.active -= 1

    def _busy(self) -> Unavailable:
        load = f"{self.active} calls are in flight and {self.queued} are waiting"
        return Unavailable(f"is busy: {load}. Try again soon, or raise its `concurrency` or `queue`", {"retryAfter": 1})
