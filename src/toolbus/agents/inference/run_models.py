"""The models of one run. Each request passes here, to be held against the budget, priced, and given a fallback."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_ai import messages as wire
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel

from toolbus.agents.chat.text_stream import TextStream
from toolbus.agents.inference.prices import cost_of, has_price
from toolbus.agents.inference.recording import Recording
from toolbus.agents.inference.transfer import OnText, send
from toolbus.agents.llm import client
from toolbus.agents.llm.models import Model
from toolbus.agents.llm.replies import reply_once
from toolbus.agents.runs.context import RunContext, RunFailed
from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject

_TURN = re.compile(r"@turn/\d+")
_COST = "@cost"  # The record that sums up what the run's own requests have cost.


class RunModels:
    """`models` are in the order of preference. After one has failed, this attempt stays with the next."""

    def __init__(self, run: RunContext, models: Sequence[Model], recording: Recording | None) -> None:
        self.run = run
        self._models = models
        self._current = 0
        self._recording = recording

    async def require_prices(self) -> None:
        if self.run.budget.cost is None:
            return
        for model in self._models:
            if not await asyncio.to_thread(has_price, model):
                raise UsageError(
                    f"`budget.cost` needs the price of {model}, which is not known. Give the model "
                    "`price: {input: 0.5, output: 1.5}`, in US dollars for a million tokens, or zeros if it is free."
                )

    def as_model(self, **overrides: Any) -> Model:
        """One model that stands for them all. `overrides` replace settings of each, such as `max_tokens`."""
        first = self._models[0]
        settings = replace(first.settings, **overrides)
        return _Combined(first.provider, first.name, first.url, first.key, settings, models=self, overrides=overrides)

    @property
    def first(self) -> Model:
        return self._models[0]

    async def reply(
        self, key: str, messages: list[Any], tool_definitions: Sequence[JsonObject] = (), **overrides: Any
    ) -> wire.ModelResponse:
        """Make a request that is not part of the agent's conversation, unless the step log has its reply."""
        return await reply_once(self.run, key, self.as_model(**overrides), messages, tool_definitions)

    async def request(
        self, messages: list[Any], settings: Any, parameters: ModelRequestParameters, overrides: JsonObject
    ) -> wire.ModelResponse:
        """`settings` were made for the first model."""
        self.run.require_model_budget()
        agent = self.run.ctx.caller.via[-1]
        if self._recording and self._recording.replaying:
            replayed: wire.ModelResponse = self._recording.replay(agent, messages)
            return replayed
        response = await self._first_response(messages, settings, parameters, overrides)
        if self._recording:
            self._recording.record(agent, messages, response)
        return response

    async def _first_response(
        self, messages: list[Any], settings: Any, parameters: ModelRequestParameters, overrides: JsonObject
    ) -> wire.ModelResponse:
        while True:
            index = self._current
            model = self._models[index]
            if index:
                settings = client.request_settings(replace(model, settings=replace(model.settings, **overrides)))
            try:
                response = await send(model, messages, settings, parameters, self._reader())
            except Exception as error:  # Servers that are only nearly compatible break the client in many ways.
                if len(self._models) == 1 or _refuses_format(error, settings):
                    raise
                self._fall_back(index, error)
            else:
                self._add_cost(await asyncio.to_thread(cost_of, model, response.usage))
                return response

    def _reader(self) -> OnText | None:
        """Only the replies in the conversation itself are shown, and not those to a summary or a tool's sampling."""
        step_log = self.run.step_log
        if not self.run.streams:
            return None
        running = [each.key for each in step_log.records.values() if each.kind == "model" and each.state == "running"]
        return TextStream(step_log).add if running and _TURN.fullmatch(running[-1]) else None

    def _fall_back(self, index: int, error: Exception) -> None:
        model = self._models[index]
        failure = f"{model} failed: {client.explain_error(error, model.key)}"
        if index + 1 == len(self._models):
            raise RunFailed(f"neither did its fallbacks. The last, {failure}") from None
        self._current = max(self._current, index + 1)
        self.run.step_log.decide(f"model {index + 2}", "fallback", f"{self._models[index + 1]} was tried. {failure}")

    def _add_cost(self, cost: float | None) -> None:
        step_log = self.run.step_log
        record = step_log.open(_COST, "note", state="done")
        step_log.change(record, cost=None if cost is None or record.cost is None else record.cost + cost)


def _refuses_format(error: Exception, settings: Any) -> bool:
    """The client asks the same model again without the schema, so this needs no fallback."""
    is_refusal = isinstance(error, ModelHTTPError) and error.status_code in (400, 422)
    return is_refusal and "response_format" in settings.get("extra_body", ())


@dataclass(frozen=True, kw_only=True)
class _Combined(Model):
    models: RunModels = field(compare=False, repr=False)
    overrides: JsonObject = field(compare=False, repr=False)

    @cached_property
    def api(self) -> Any:
        return _CombinedApi(self.models, self.overrides)


class _CombinedApi(WrapperModel):
    def __init__(self, models: RunModels, overrides: JsonObject) -> None:
        super().__init__(models.first.api)
        self._models = models
        self._overrides = overrides

    async def request(
        self, messages: list[Any], model_settings: Any, model_request_parameters: ModelRequestParameters
    ) -> wire.ModelResponse:
        return await self._models.request(messages, model_settings, model_request_parameters, self._overrides)
