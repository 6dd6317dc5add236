"""Scoring tools by the words they share with a request: BM25F over name, description and parameters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from toolbus.catalog.search.fields import Fields
from toolbus.text import keywords

Scores = NDArray[np.float32]

SATURATION = 1.5


@lru_cache(maxsize=2**16)
def _weigh(fields: Fields) -> tuple[NDArray[np.int64], Scores]:
    weights: Counter[int] = Counter()
    for text, weight in zip(fields, (1, 2, 1, 0.5, 0.3), strict=True):
        for term in keywords(text):
            weights[hash(term)] += weight  # type: ignore[assignment]
    return np.fromiter(weights, np.int64), np.fromiter(weights.values(), np.float32)


class Lexicon:
    def __init__(self, tools: Sequence[Fields]) -> None:
        self._size = len(tools)
        terms, weights = zip(*map(_weigh, tools), strict=True)
        order = np.argsort(flat := np.concatenate(terms))
        self._terms = flat[order]
        self._tools = np.repeat(np.arange(len(tools)), [len(each) for each in terms])[order]
        weight = np.concatenate(weights)[order]
        self._weights = weight / (weight + SATURATION)

    def scores(self, terms: Mapping[str, float]) -> Scores:
        scores = np.zeros(self._size, np.float32)
        for term, weight in terms.items():
            start, end = self._terms.searchsorted([hash(term), hash(term) + 1])
            rarity = np.log(1 + (self._size - (end - start) + 0.5) / (end - start + 0.5))
            scores[self._tools[start:end]] += weight * rarity * self._weights[start:end]
        return scores
