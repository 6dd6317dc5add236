"""Checking a caller's value without holding the event loop: at once if that is surely quick, or else in a worker."""

import asyncio
from functools import cached_property
from time import perf_counter
from typing import Any

from toolbus._util.loop_budget import LoopBudget
from toolbus.protocol.json import JsonObject, encode, packed_length
from toolbus.protocol.schema import Schema, invalid_arguments, unknown_arguments
from toolbus.protocol.schema_cost import BACKTRACKS, CheckingCost, Size, compiling_cost

_QUICK = 25_000_000  # Nanoseconds that one check may take on the event loop.
_TRIVIAL = 200_000  # A check that takes no more than this needs no allowance.
_EXPLAINING = 20  # Saying what is wrong takes up to this many times as long as the check.
_LARGEST_EXPLAINED = 200_000  # Bytes. An explanation copies the value several times.
_PAUSE = 0.005  # Seconds.

_allowance = LoopBudget()  # When it is spent, checks go to the workers, where each caller has a share.


class BoundedSchema:
    """Raises `ValueError` if the schema is not valid. One that is slow to compile raises it from `problems` instead."""

    def __init__(self, source: JsonObject) -> None:
        self.source = source
        self._compiling = compiling_cost(source)
        self._schema = Schema(source, BACKTRACKS) if self._compiling <= _QUICK else None

    @cached_property
    def _cost(self) -> CheckingCost:
        return CheckingCost(self.source, self._schema is not None and self._schema.is_compiled)

    @cached_property
    def _always_trivial(self) -> int:
        """Any value with up to this many bytes is trivial to check, whatever its shape."""
        lengths = (2**power for power in range(20))
        return max((each for each in lengths if self._cost.of(Size.of_length(each)) <= _TRIVIAL), default=0)

    def accepts_at_once(self, value: Any) -> bool:
        """True if the value fits. After False, only `problems` can tell."""
        if self._schema is None:
            return False
        try:
            length = packed_length(value)
            if length <= self._always_trivial:
                return self._schema.accepts(value)
            if _allowance.is_spent:
                return False
            with _allowance:
                return self._is_quick(value, length) and self._schema.accepts(value)
        except (ValueError, TypeError, RecursionError):
            return False

    def _is_quick(self, value: Any, length: int) -> bool:
        return self._cost.of(Size.of_length(length)) <= _QUICK or self._cost.of(Size.of(value, length)) <= _QUICK

    def problems_at_once(self, value: Any) -> list[str] | None:
        """What is wrong with a value, or None if only a worker can tell."""
        try:
            return self._explain(value, len(encode(value)))
        except (ValueError, TypeError, RecursionError) as error:
            return [str(error)]

    def _explain(self, value: Any, length: int) -> list[str] | None:
        if self._schema is None or _allowance.is_spent or length > _LARGEST_EXPLAINED:
            return None
        if _EXPLAINING * (self._compiling + self._cost.of(Size.of(value, length))) > _QUICK:
            return None
        with _allowance:
            problems = self._schema.problems(value)
        # With few steps allowed, a pattern may have given up on a value that fits.
        return None if problems and self._cost.backtracks else problems

    async def problems(self, value: Any, caller: str) -> list[str]:
        """What is wrong with a value. A check that passes its time limit is a problem, so it never lets a value in."""
        began = perf_counter()
        if self.accepts_at_once(value):
            return []
        if perf_counter() - began > _PAUSE:  # The value is so large that each pass over it holds up other requests.
            await asyncio.sleep(_PAUSE)
        try:
            encoded = encode(value)
            problems = self._explain(value, len(encoded))
        except (ValueError, TypeError, RecursionError) as error:
            return [str(error)]
        if problems is not None:
            return problems
        from toolbus.server.schema_workers import pool

        return await pool.problems(encode(self.source), encoded, caller)

    async def check_arguments(self, tool: str, arguments: JsonObject, caller: str) -> None:
        """Raise a `ToolError` that a model can act on."""
        if problems := await self.problems(arguments, caller):
            raise invalid_arguments(tool, problems + unknown_arguments(self.source, arguments))
