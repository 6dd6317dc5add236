"""Scoring tools by the terms they share with a request: BM25F, with a bonus where the request covers a tool's name."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from toolbus.catalog.search.fields import Fields, spaced
from toolbus.catalog.search.glossary import MEANINGS, meanings
from toolbus.text.tokenizer import keywords

Scores = NDArray[np.float32]

SATURATION = 1.5
LENGTH_PENALTY = 0.6
NAME_BONUS = 0.9
# Each field's weight and usual length. The lengths are fixed, not averaged over the catalog, so that what is worked
# out for a tool holds whatever else comes and goes.
_FIELDS = {
    "server": (1.5, 2),
    "name": (2.5, 4),
    "summary": (0.5, 10),
    "description": (1.0, 20),
    "parameters": (0.5, 10),
    "details": (0.3, 30),
}
_SENTENCE_END = re.compile(r"\.\s|[。\n]")
_POSTING = np.dtype([("term", np.int64), ("weight", np.float32), ("name_share", np.float32)])


class Lexicon:
    """Which tools hold each term, in flat arrays that are sorted by the term's hash."""

    def __init__(self, tools: Sequence[Fields]) -> None:
        each = [_postings(tool) for tool in tools]
        postings = np.frombuffer(b"".join(each), _POSTING)
        order = np.argsort(postings["term"])
        self._size = len(tools)
        self._tools = np.repeat(np.arange(len(tools)), [len(one) // _POSTING.itemsize for one in each])[order]
        self._terms, self._weights, self._name_shares = (postings[column][order] for column in _POSTING.names or ())

    def scores(self, terms: Mapping[str, float]) -> Scores:
        scores, covered = np.zeros((2, self._size), np.float32)
        hashes = np.fromiter(map(hash, terms), np.int64)
        starts, ends = (self._terms.searchsorted(hashes, side).tolist() for side in ("left", "right"))
        for weight, start, end in zip(terms.values(), starts, ends, strict=True):
            if count := end - start:
                tools, rarity = self._tools[start:end], math.log((self._size + 1) / (count + 0.5))
                np.add.at(scores, tools, weight * rarity * self._weights[start:end])
                np.add.at(covered, tools, self._name_shares[start:end])
        scores *= 1 + NAME_BONUS * covered**2
        return scores


@lru_cache(maxsize=2**16)
def _postings(tool: Fields) -> bytes:
    texts = tool._asdict() | {"summary": _SENTENCE_END.split(tool.description, 1)[0]}
    counts: defaultdict[str, float] = defaultdict(float)
    for field, (weight, usual) in _FIELDS.items():
        terms = keywords(texts[field])
        length = sum(1 if term.isascii() else 0.3 for term in terms)  # A Chinese word makes three or four terms.
        weight /= 1 - LENGTH_PENALTY + LENGTH_PENALTY * length / usual
        for term in terms + meanings(texts[field], terms):
            counts[term] += weight
    # Any word of the same meaning covers a word of the name.
    name = {MEANINGS.get(term, [term])[0] for term in keywords(spaced(tool.name.partition("\n")[0]))}
    share = 1 / (len(name) + 0.5)
    rows = [(hash(term), count / (count + SATURATION), share * (term in name)) for term, count in counts.items()]
    return np.array(rows, _POSTING).tobytes()
