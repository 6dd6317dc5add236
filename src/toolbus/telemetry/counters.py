"""Call counts and latency histograms. A call only adds to two integers; totals are computed when they are read."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from math import ceil
from operator import sub

from toolbus.protocol.endpoint import Request, RequestContext
from toolbus.protocol.json import JsonObject
from toolbus.protocol.outcome import OK, Outcome
from toolbus.telemetry.logs import Sampled, trace_id

# The histogram's upper bounds, in microseconds: 0.1 ms to 800 s. Each is about a quarter above the one before.
_STEPS = (100, 125, 160, 200, 250, 320, 400, 500, 630, 800)
BOUNDS: tuple[int, ...] = tuple(step * 10**power for power in range(7) for step in _STEPS)
_BUCKETS = len(BOUNDS) + 1  # The last is for slower calls.
SECONDS_KEPT = 3600
# A histogram: the number of calls in each bucket, and then the total time of each bucket's calls in microseconds.
# It is a plain list so that histograms can be added and subtracted column by column.
Tally = list[int]


def _empty() -> Tally:
    return [0] * (2 * _BUCKETS)


def added(tallies: Iterable[Tally]) -> Tally:
    return [sum(column) for column in zip(_empty(), *tallies, strict=True)]


def calls_in(tally: Tally) -> int:
    return sum(tally[:_BUCKETS])


def calls_within(tally: Tally, bound: int) -> int:
    """The number of calls that took at most this long. `bound` is one of `BOUNDS`."""
    return sum(tally[: BOUNDS.index(bound) + 1])


def micros_in(tally: Tally) -> int:
    return sum(tally[_BUCKETS:])


def quantile(tally: Tally, share: float) -> float | None:
    """Return a latency quantile in milliseconds: the mean of its bucket, which is exact if those calls are alike."""
    rank = share * calls_in(tally)
    for count, micros in zip(tally[:_BUCKETS], tally[_BUCKETS:], strict=True):
        if 0 < rank <= count:
            return round(micros / count / 1000, 3)
        rank -= count
    return None


def _total(*servers: dict[str, Tally]) -> Tally:
    """Return the number of errors, followed by the sum of all the histograms."""
    errors = sum(
        calls_in(tally) for outcomes in servers for outcome, tally in outcomes.items() if outcome != Outcome.OK
    )
    return [errors, *added(tally for outcomes in servers for tally in outcomes.values())]


def _sum_of_totals(totals: Iterable[Tally]) -> Tally:
    return list(map(sum, zip([0, *_empty()], *totals, strict=True)))


def summary(total: Tally) -> JsonObject:
    errors, *tally = total
    return {"calls": calls_in(tally), "errors": errors, "p50": quantile(tally, 0.5), "p95": quantile(tally, 0.95)}


class CallCounters:
    def __init__(self) -> None:
        # By server and outcome. Unknown names count under "", so that a caller cannot make this table grow.
        self.tallies: defaultdict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(_empty))
        self._seconds: deque[tuple[int, Tally]] = deque(maxlen=SECONDS_KEPT)  # Each second and its `_total`.
        self._last_total = _total()
        # Failures are sampled separately, so that many successes cannot hide them.
        self._successes = Sampled("toolbus.calls")
        self._failures = Sampled("toolbus.calls")

    def count(self, request: Request, ctx: RequestContext, outcome: str, micros: int) -> None:
        entry = request.target
        tally = self.tallies[entry.server if entry else ""][outcome]
        bucket = bisect_left(BOUNDS, micros)
        tally[bucket] += 1
        tally[_BUCKETS + bucket] += micros
        log = self._successes if outcome == OK else self._failures
        if log.wanted():
            record = request.record
            # With no entry, it is a view's own tool, such as `run_code`, or a name that only the caller has chosen.
            own_tool = record.tool if record and outcome in (Outcome.OK, Outcome.ERROR, Outcome.WAITING) else None
            about = {"caller": ctx.caller.name, "tool": entry.id if entry else own_tool, "outcome": outcome}
            log.write(request.method, **about, ms=micros / 1000, trace=record.trace if record else trace_id(ctx.trace))

    def tick(self, second: int) -> None:
        """Assign the calls since the last tick to this second."""
        total = _total(*self.tallies.values())
        if total != self._last_total:
            self._seconds.append((second, list(map(sub, total, self._last_total))))
            self._last_total = total

    def history(self, now: int, seconds: int, points: int) -> JsonObject:
        """Return a `summary` of the last `seconds`, and one for each of `points` intervals, oldest first."""
        step = ceil(seconds / points)
        first = (now // step - points + 1) * step  # Fixed boundaries keep a chart steady when it refreshes.
        steps: list[list[Tally]] = [[] for _ in range(points)]
        for second, counted in self._seconds:
            if first <= second <= now:
                steps[(second - first) // step].append(counted)
        totals = [_sum_of_totals(counted) for counted in steps]
        series = [{"at": first + index * step} | summary(total) for index, total in enumerate(totals)]
        return summary(_sum_of_totals(totals)) | {"step": step, "points": series}

    def by_server(self) -> dict[str, JsonObject]:
        """Return a `summary` for each server, since the process started."""
        return {server: summary(_total(outcomes)) for server, outcomes in self.tallies.items()}
