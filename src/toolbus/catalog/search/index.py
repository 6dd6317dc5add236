"""The index of one catalog."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from toolbus.catalog.search.fields import fields_of
from toolbus.catalog.search.lexical import Lexicon
from toolbus.protocol.wire import Json
from toolbus.text import keywords


class ToolIndex:
    def __init__(
        self, tools: Mapping[str, Json], semantic: bool | str | None = None, cache: Path | None = None
    ) -> None:
        self._ids = list(tools)
        self._lexicon = Lexicon([fields_of(*each) for each in tools.items()]) if tools else None

    def search(
        self,
        query: str,
        n: int = 10,
        *,
        allowed: Callable[[str], bool] | None = None,
        boost: Mapping[str, float] | None = None,
    ) -> list[tuple[str, float]]:
        """The best tools first. The best match by text scores 1, and `boost` is added on that scale."""
        if not self._lexicon:
            return []
        scores = self._lexicon.scores(dict.fromkeys(keywords(query), 1.0))
        scores /= scores.max() or 1
        scores += np.array([(boost or {}).get(id, 0) for id in self._ids], np.float32)
        found = [(self._ids[at], float(scores[at])) for at in np.argsort(-scores) if scores[at] > 0]
        return [each for each in found if not allowed or allowed(each[0])][:n]
