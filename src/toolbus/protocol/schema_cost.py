"""Upper estimates of the time that a JSON Schema takes to compile, and to check a value.

A running check cannot be interrupted, so its cost must be known before it starts. The estimates are in nanoseconds and
err on the high side. Whatever cannot be estimated costs `math.inf`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any

from toolbus.protocol.json import JsonObject, encode

BACKTRACKS = 1000  # The estimates hold for a validator that gives up on a pattern after this many steps.
DEPTH = 12  # How many levels of a value are estimated.
_MOST_SUBSCHEMAS = 4000
_MOST_NODES = 150_000
_MOST_DECIMALS = 10_000
_LARGEST_SCHEMA = 200_000  # Bytes.
_KEYWORD = 30  # The time that one keyword takes on one node.
_COMPARISON = 1000  # The time that `uniqueItems` takes on two nodes whose hashes are equal.

_PLAIN = (str, float, bool, type(None))  # Each value of these types is one node.
_ON_THE_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_ON_MEMBERS = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *_UNEVALUATED,
)
_COMPARED = ("enum", "const", "required", "dependentRequired", "dependencies")
_NEEDS_BACKTRACKING = re.compile(r"\(\?(?!:)|\\[1-9kbBGKg]|[*+?}]\+")
_COUNTED = re.compile(r"(\)?)\{(?:\d*,)?(\d+),?\}")


@dataclass(frozen=True)
class Size:
    """Upper bounds on what a value holds."""

    nodes: float
    characters: float
    depth: float

    @staticmethod
    def of_length(length: int) -> "Size":
        """The most that fits in so many bytes of JSON or MessagePack."""
        return Size(length, length, length)

    @staticmethod
    def of(value: Any, length: int) -> "Size":
        """Measure a value that takes `length` bytes. One with very many nodes is judged by its length alone."""
        nodes = 1
        depth = 0
        level = [value]
        while level:
            below: list[Any] = []
            for kind in set(map(type, level)).difference(_PLAIN):
                values: list[Any] = [each for each in level if type(each) is kind]
                if issubclass(kind, dict | list):
                    nodes += sum(map(len, values))
                    if nodes > _MOST_NODES:
                        return Size.of_length(length)
                    below.extend(chain.from_iterable(map(dict.values, values) if issubclass(kind, dict) else values))
                elif issubclass(kind, Decimal):  # Each keyword reads all the digits of a long number.
                    if len(values) > _MOST_DECIMALS:
                        return Size.of_length(length)
                    nodes += 2 * sum(map(len, map(str, values)))
                elif issubclass(kind, int):
                    nodes += sum(bits // 4 for bits in map(int.bit_length, values) if bits > 63)
            level = below
            depth += 1
        return Size(nodes, length, depth)


@dataclass
class _Rate:
    """The time for a value itself, for each node below it, for each character, and for each pair of nodes."""

    itself: float = 0
    node: float = 0
    character: float = 0
    pair: float = 0

    def as_member(self) -> "_Rate":
        """The rate for the value that holds this one. A node is either the member itself, or lies below it."""
        return _Rate(node=max(self.itself, self.node), character=self.character, pair=self.pair)

    def add(self, other: "_Rate") -> None:
        self.itself += other.itself
        self.node += other.node
        self.character += other.character
        self.pair += other.pair

    def raise_to(self, other: "_Rate") -> None:
        self.itself = max(self.itself, other.itself)
        self.node = max(self.node, other.node)
        self.character = max(self.character, other.character)
        self.pair = max(self.pair, other.pair)


class _CannotEstimate(Exception):
    pass


class CheckingCost:
    """`is_compiled` says whether jsonschema-rs does the checking. Python's own patterns have no bound at all."""

    def __init__(self, schema: JsonObject, is_compiled: bool) -> None:
        self._root = schema
        self._is_compiled = is_compiled
        self._rates: dict[tuple[int, int], _Rate] = {}
        self._visits = 0
        self._goes_deeper = False
        self.backtracks = False
        try:
            self._rate = self._rate_of(schema, DEPTH)
        except (_CannotEstimate, RecursionError):
            self._rate = _Rate(node=math.inf)
        self._rates.clear()

    def of(self, size: Size) -> float:
        if self._goes_deeper and size.depth > DEPTH:
            return math.inf
        rate = self._rate
        time = rate.itself + rate.node * size.nodes + rate.character * size.characters + rate.pair * size.nodes**2
        return time if self._is_compiled else 10 * time

    def _rate_of(self, schema: Any, depth: int) -> _Rate:
        self._visits += 1
        if self._visits > _MOST_SUBSCHEMAS:
            raise _CannotEstimate
        if not isinstance(schema, dict):
            return _Rate(itself=_KEYWORD)
        if depth == 0:
            self._goes_deeper = True
            return _Rate()
        key = (id(schema), depth)
        if key not in self._rates:
            self._rates[key] = self._sum_of_parts(schema, depth)
        return self._rates[key]

    def _sum_of_parts(self, schema: JsonObject, depth: int) -> _Rate:
        rate = _Rate()
        for each in _members(schema.get("properties")):  # A node lies under only one of the properties.
            rate.raise_to(self._rate_of(each, depth - 1).as_member())
        rate.add(self._own_rate(schema))
        for each in (*_subschemas(schema, _ON_MEMBERS), *_members(schema.get("patternProperties"))):
            rate.add(self._rate_of(each, depth - 1).as_member())
        for each in self._on_the_same_value(schema):
            rate.add(self._rate_of(each, depth))
        if schema.keys() & _UNEVALUATED:  # These run the other keywords again.
            rate.add(rate)
        return rate

    def _own_rate(self, schema: JsonObject) -> _Rate:
        compared = sum(len(encode(schema[keyword])) for keyword in _COMPARED if keyword in schema)
        lookups = len(_members(schema.get("properties")))
        rate = _Rate(itself=_KEYWORD * (len(schema) + lookups) + 4 * compared, node=_KEYWORD, character=0.05)
        if schema.keys() & {"enum", "const"}:  # These read the nodes below the value too.
            rate.node += 4 * compared
        if schema.get("uniqueItems"):
            rate.pair = _COMPARISON
        if "multipleOf" in schema:
            rate.itself += 30_000
        for pattern in _patterns(schema):
            if not self._is_compiled:
                raise _CannotEstimate
            states = _states(pattern)
            if _NEEDS_BACKTRACKING.search(pattern):  # Each step may read the whole text again.
                self.backtracks = True
                rate.add(_Rate(itself=BACKTRACKS * 40, node=BACKTRACKS * 40, character=BACKTRACKS * (3 + states / 4)))
            else:
                rate.add(_Rate(character=6 * states))
        return rate

    def _on_the_same_value(self, schema: JsonObject) -> Iterator[Any]:
        has_own_base = schema is not self._root and schema.keys() & {"$id", "id"}
        if has_own_base or schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise _CannotEstimate
        yield from _subschemas(schema, _ON_THE_SAME_VALUE)
        yield from _members(schema.get("dependentSchemas"))
        yield from _members(schema.get("dependencies"))
        if "$ref" in schema:
            yield self._target(str(schema["$ref"]))

    def _target(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        if start != "#" or "%" in reference:
            raise _CannotEstimate
        target: Any = self._root
        for step in steps:
            try:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step)] if isinstance(target, list) else target[name]
            except (LookupError, TypeError, ValueError):
                raise _CannotEstimate from None
            own_base = target.get("$id", target.get("id")) if isinstance(target, dict) else None
            if isinstance(own_base, str):
                raise _CannotEstimate
        return target


def compiling_cost(schema: JsonObject) -> float:
    text = encode(schema)
    if len(text) > _LARGEST_SCHEMA or text.count(b'"unevaluated') > 10:
        return math.inf
    time = 50.0 * len(text)
    if b'"pattern' in text:
        for pattern in _all_patterns(schema):
            per_state = 400_000 if "\\p" in pattern.lower() else 5000  # A Unicode class is a large automaton.
            time += 200_000 + per_state * _states(pattern)
    return time


def _states(pattern: str) -> float:
    """The length of a pattern once its counted repetitions are written out."""
    states = float(len(pattern))
    for of_a_group, digits in _COUNTED.findall(pattern):
        count = max(float(digits), 1)
        states = states * count if of_a_group else states + count
    return states


def _patterns(schema: JsonObject) -> list[str]:
    found = [schema.get("pattern")]
    by_pattern = schema.get("patternProperties")
    if isinstance(by_pattern, dict):
        found.extend(by_pattern)
    return [pattern for pattern in found if isinstance(pattern, str)]


def _all_patterns(schema: JsonObject) -> Iterator[str]:
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield from _patterns(node)
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)


def _members(mapping: Any) -> list[Any]:
    return list(mapping.values()) if isinstance(mapping, dict) else []


def _subschemas(schema: JsonObject, keywords: tuple[str, ...]) -> Iterator[Any]:
    for keyword in schema.keys() & keywords:
        value = schema[keyword]
        yield from value if isinstance(value, list) else [value]
