"""The questions of a run that each caller was last shown. A decision that does not give `shown` is about those."""

from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa

from toolbus.protocol.errors import UsageError
from toolbus.protocol.json import JsonObject, decode, encode
from toolbus.store.database import Store, StoreError
from toolbus.store.tables import shown_questions

Fingerprints = dict[str, str | None]  # By step. A question that 0.2.0 stored has none.
_DECIDED = "decided"  # In place of a fingerprint. It matches no question.


def _fingerprints(questions: Sequence[JsonObject]) -> Fingerprints:
    return {each["step"]: each.get("shown") for each in questions}


class ShownQuestions:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def last(self, id: str, caller: str) -> Fingerprints | None:
        """Return None if the caller has neither been shown a question of the run nor decided one."""
        ours = shown_questions.c.run == id, shown_questions.c.caller == caller
        rows = await self._store.rows(sa.select(shown_questions.c.questions).where(*ours))
        return decode(rows[0].questions) if rows else None

    async def remember(self, run: JsonObject, caller: str) -> None:
        questions = _fingerprints(run["waiting"])
        if questions and questions != await self.last(run["id"], caller):
            await self._save(run["id"], caller, questions)

    async def remember_decided(self, id: str, caller: str, step: str) -> None:
        """If the step asks again, naming it is not enough to decide it: that decision may be a repeat of this one."""
        known = await self.last(id, caller) or {}
        await self._save(id, caller, known | {step: _DECIDED})

    async def _save(self, id: str, caller: str, questions: Fingerprints) -> None:
        row = {"run": id, "caller": caller, "questions": encode(questions)}
        with suppress(StoreError):  # A run can still be read on a full disk.
            await self._store.execute(self._store.upsert(shown_questions, **row))

    async def known_at_decision(self, run: JsonObject, caller: str) -> Fingerprints:
        """Return the questions that the caller knows of.

        A caller that has never looked at the run, as a script may not, knows what it asks now. That holds for its first
        decision only, and not if someone else has moved the run on.
        """
        has_moved_on = any(each["by"] not in (None, caller) for each in run["decisions"])
        first = {} if has_moved_on else _fingerprints(run["waiting"])
        insert = self._store.insert(shown_questions).values(run=run["id"], caller=caller, questions=encode(first))
        await self._store.execute(insert.on_conflict_do_nothing())
        return await self.last(run["id"], caller) or {}


def meant_question(
    run: JsonObject, known: Fingerprints, verdict: str, step: str | None
) -> tuple[str | None, str | None]:
    """Return the step and the fingerprint of the question that a decision without `shown` is about."""
    asked = _fingerprints(run["waiting"])
    if step:
        return step, known.get(step, asked.get(step))
    if len(asked) > 1:
        raise UsageError(f"Say which step this is about, with --step. These wait: {', '.join(asked)}.")
    if not asked:
        if verdict in ("done", "retry", "reject"):  # An interrupted write becomes a question when the run is resumed.
            return None, None
        raise UsageError(f"Nothing in the run {run['id']!r} waits for a decision. See: toolbus runs {run['id']}")
    [step] = asked
    if step not in known:
        cause = "the run asks something that you have not been shown"
        raise UsageError(f"Nothing was decided: {cause}. Look first: toolbus runs {run['id']}")
    return step, known[step]
