"""Input requests for modern callers. A call is suspended here while its caller is told `input_required`.

The call is resumed and never run again. So what it did before it asked is done once, and it passes the gateway's
middleware once.
"""

import asyncio
import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass

from toolbus._util.task_set import ignore_failure
from toolbus.protocol.endpoint import BackChannel, Handler, Request, RequestContext
from toolbus.protocol.errors import INVALID_PARAMS, LIMITED, McpError, OutcomeUnknown
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import string_param
from toolbus.protocol.owned_ids import new_owned_id, owner_of
from toolbus.protocol.revisions import LOG, PROGRESS, TARGET_FIELD
from toolbus.protocol.shares import Shares
from toolbus.server.request_body import keep_counted

MAX_SUSPENDED = 10_000
MAX_SUSPENDED_PER_CALLER = 1000
INPUT_TIMEOUT = 600.0  # Seconds that a caller has to answer an input request.


class SuspendedCall(BackChannel):
    """One call across its rounds. A round is one request that starts or resumes it.

    It takes over the context of its first request.
    """

    def __init__(self, handle: Handler, request: Request, ctx: RequestContext) -> None:
        self.caller = ctx.caller
        self.subject = _subject(request, ctx)
        self.missing: dict[str, JsonObject] = {}
        self._round: RequestContext | None = None  # Of the request that is waiting on it now.
        self._given: JsonObject = {}
        self._loop = asyncio.get_running_loop()
        # These are futures, because most calls never ask, and an `Event` takes several times as long to make.
        self._paused: asyncio.Future[None] | None = None
        self._resumed: asyncio.Future[None] | None = None
        self._one_at_a_time = asyncio.Lock()
        ctx.channel = self
        self.task = self._loop.create_task(self._run(handle, request, ctx), name="call")

    async def _run(self, handle: Handler, request: Request, ctx: RequestContext) -> JsonObject:
        try:
            return await handle(request, ctx)
        finally:
            _wake(self._paused)
            _wake(self._resumed)

    async def run_round(self, round: RequestContext, answers: JsonObject) -> None:
        """Give the call these answers, and wait until it has ended or lacks another answer."""
        self._round = round
        self._given = answers
        self._paused = self._loop.create_future()
        _wake(self._resumed)
        try:
            await self._paused
        except asyncio.CancelledError:
            self.task.cancel()
            ignore_failure(self.task)
            raise
        finally:
            self._round = None

    def notify(self, method: str, params: JsonObject) -> None:
        if self._round is None:
            return
        if method == PROGRESS:
            self._round.progress(params)
        elif method == LOG:
            self._round.log(params)

    async def ask(self, questions: dict[str, JsonObject]) -> dict[str, JsonObject]:
        async with self._one_at_a_time:
            answers: dict[str, JsonObject] = {}
            while True:
                if self.task.done():  # Work that outlives the call, as one with an idempotency key does.
                    raise McpError(LIMITED, "The client did not come back with an answer.")
                answers |= {key: self._given.pop(key) for key in questions.keys() & self._given.keys()}
                self.missing = {key: question for key, question in questions.items() if key not in answers}
                if not self.missing:
                    return answers
                self._resumed = self._loop.create_future()
                _wake(self._paused)
                await self._resumed


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)


def check_input_responses(answers: object) -> JsonObject:
    if not isinstance(answers, dict) or not all(isinstance(answer, dict) for answer in answers.values()):
        raise McpError(INVALID_PARAMS, "Invalid params: inputResponses must map each key to a result.")
    return answers


def _subject(request: Request, ctx: RequestContext) -> tuple[object, ...]:
    """What must be the same in every round of a call."""
    params = request.params
    return ctx.caller.name, request.method, params.get(TARGET_FIELD[request.method]), params.get("arguments") or {}


@dataclass(slots=True)
class _Suspension:
    call: SuspendedCall
    expiry: asyncio.TimerHandle
    stop_watching_token: Callable[[], object]


class SuspendedCalls:
    """The calls that wait for input, by their `requestState`. A state is a signed owned id, and is used once."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._key = os.urandom(32)
        self._suspended: dict[str, _Suspension] = {}
        self._shares = Shares(MAX_SUSPENDED)

    def __len__(self) -> int:
        return len(self._suspended)

    async def run(self, handle: Handler, request: Request, ctx: RequestContext) -> JsonObject:
        """Start or resume a call, and return its result or its next input requests."""
        params = request.params
        answers = check_input_responses(params.pop("inputResponses")) if "inputResponses" in params else {}
        round = RequestContext(ctx.caller, ctx.channel)
        round.progress_token = ctx.progress_token
        round.log_level = ctx.log_level
        is_first_round = "requestState" not in params
        call = SuspendedCall(handle, request, ctx) if is_first_round else self._resume(request, ctx)
        if not call.task.done():
            await call.run_round(round, answers)
        if call.task.done():
            return call.task.result()
        if is_first_round:
            ignore_failure(call.task)
            keep_counted(call.task)
        return {"resultType": "input_required", "inputRequests": call.missing, "requestState": self._suspend(call)}

    def abandon(self, request: Request, ctx: RequestContext) -> None:
        """Cancel the call that a request would resume."""
        self._resume(request, ctx).task.cancel()

    def _suspend(self, call: SuspendedCall) -> str:
        held = self._shares.held.get(call.caller.account, 0)
        if held >= MAX_SUSPENDED_PER_CALLER or not self._shares.take(call.caller):
            call.task.cancel()
            raise McpError(LIMITED, "Too many calls are waiting for answers. Answer some, then try again.")
        state = self._signed(new_owned_id(self._node))
        expiry = asyncio.get_running_loop().call_later(INPUT_TIMEOUT, self._drop, state)
        self._suspended[state] = _Suspension(call, expiry, call.caller.on_revoked(lambda: self._drop(state)))
        return state

    def _signed(self, name: str) -> str:
        return f"{name}.{hmac.digest(self._key, name.encode(), 'sha256')[:16].hex()}"

    def _resume(self, request: Request, ctx: RequestContext) -> SuspendedCall:
        state = string_param(request.params, "requestState")
        ours = owner_of(state) == self._node
        signed = self._signed(state.rpartition(".")[0])
        if state.count(".") != 2 or (ours and not hmac.compare_digest(state.encode(), signed.encode())):
            raise McpError(INVALID_PARAMS, "Invalid params: requestState is not as it was handed out.")
        if state not in self._suspended:
            raise OutcomeUnknown("Outcome unknown: the call that asked has expired, ended, or lost its process.")
        if self._suspended[state].call.subject != _subject(request, ctx):
            raise McpError(INVALID_PARAMS, "Invalid params: requestState belongs to another call.")
        return self._remove(state)

    def _remove(self, state: str) -> SuspendedCall:
        suspension = self._suspended.pop(state)
        suspension.expiry.cancel()
        suspension.stop_watching_token()
        self._shares.release(suspension.call.caller)
        return suspension.call

    def _drop(self, state: str) -> None:
        self._remove(state).task.cancel()

    def close(self) -> None:
        for state in list(self._suspended):
            self._drop(state)
