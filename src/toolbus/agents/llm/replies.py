"""Asks a model once: its reply is kept in the step log, and a resumed run gets it from there."""

import time
from collections.abc import Sequence
from typing import Any, cast

from pydantic_ai import messages as wire

from toolbus.agents.llm.client import request_model
from toolbus.agents.llm.models import Model
from toolbus.agents.runs.context import MAX_SUMMARY, RunContext
from toolbus.protocol.json import JsonObject


async def reply_once(
    run: RunContext,
    key: str,
    model: Model,
    messages: list[Any],
    tool_definitions: Sequence[JsonObject],
    form: JsonObject | None = None,
) -> wire.ModelResponse:
    step_log = run.step_log
    record = step_log.records.get(key)
    if record and record.state == "done":
        return cast(wire.ModelResponse, wire.ModelMessagesTypeAdapter.validate_python(record.result)[0])
    await run.fail_if_token_ended()
    record = step_log.change(step_log.open(key, "model"), state="running", started=time.time())
    if run.calls:
        await step_log.save()
    else:  # There is no result to keep yet, only progress to show.
        step_log.save_soon(0.05)
    try:
        response: wire.ModelResponse = await request_model(model, messages, tool_definitions, run.ctx.trace, form)
    except Exception as error:
        step_log.change(record, state="failed", ended=time.time(), summary=str(error)[:MAX_SUMMARY])
        raise
    summary = ", ".join(call.tool_name for call in response.tool_calls) or response.text or ""
    step_log.change(
        record,
        state="done",
        ended=time.time(),
        tokens=[record.tokens[0] + response.usage.input_tokens, record.tokens[1] + response.usage.output_tokens],
        summary=summary[:MAX_SUMMARY],
        result=wire.ModelMessagesTypeAdapter.dump_python([response], mode="json"),
    )
    step_log.save_soon()
    return response
