"""A result's shape in one short line, such as `{total: number, rows: [2000 × {id: number, note?: string}]}`."""

from functools import cached_property
from itertools import islice

from msgspec import Raw

from toolbus.gateway.results.document import Parts, parts_of

_SAMPLES = 20  # Items of an array that are looked at.
_MAX_KEYS = 60
_MAX_KEY_LENGTH = 60
_MAX_DEPTH = 4
_TYPE_BY_FIRST_BYTE = {
    ord("{"): "object",
    ord("["): "array",
    ord('"'): "string",
    ord("t"): "boolean",
    ord("f"): "boolean",
    ord("n"): "null",
}


def shape_of(value: Raw, limit: int) -> str:
    """Return the deepest description that has at most `limit` bytes."""
    root = _Place([value])
    best = root.shape(0)
    for depth in range(1, _MAX_DEPTH + 1):
        shape = root.shape(depth).encode()
        if len(shape) > limit:
            return best if depth > 1 else shape[: limit - 3].decode(errors="ignore") + "..."
        best = shape.decode()
    return best


def _type_of(value: Raw) -> str:
    return _TYPE_BY_FIRST_BYTE.get(memoryview(value)[0], "number")


def _spread(items: list[Raw]) -> list[Raw]:
    return items[:: 1 + len(items) // (_SAMPLES + 1)]


class _Place:
    """The values that have the same place in a result, such as one field of several rows. Each is split only once."""

    def __init__(self, values: list[Raw]) -> None:
        self._values = values
        self._types = list(dict.fromkeys(map(_type_of, values)))

    def shape(self, depth: int) -> str:
        if depth == 0:
            return "|".join(self._types)
        describers = {"array": self._array_shape, "object": self._object_shape}
        return "|".join(describers[name](depth) if name in describers else name for name in self._types)

    @cached_property
    def _parts(self) -> list[Parts | None]:
        return [parts_of(value) for value in self._values]

    @cached_property
    def _arrays(self) -> list[list[Raw]]:
        return [each for each in self._parts if isinstance(each, list)]

    @cached_property
    def _objects(self) -> list[dict[str, Raw]]:
        return [each for each in self._parts if isinstance(each, dict)]

    @cached_property
    def _items(self) -> "_Place":
        return _Place(_spread([item for array in self._arrays for item in _spread(array)]))

    @cached_property
    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for members in self._objects for key in islice(members, _MAX_KEYS + 1)))

    @cached_property
    def _members(self) -> dict[str, "_Place"]:
        return {key: _Place([each[key] for each in self._objects if key in each]) for key in self._keys[:_MAX_KEYS]}

    def _array_shape(self, depth: int) -> str:
        if not self._items._values:
            return "[]"
        # An array of objects is one level, because a model needs the names of the fields to pick some.
        shape = self._items.shape(depth - 1 if "array" in self._items._types else depth)
        return f"[{len(self._arrays[0])} × {shape}]" if len(self._arrays) == 1 else f"[{shape}]"

    def _object_shape(self, depth: int) -> str:
        fields = []
        for key, member in self._members.items():
            optional = "?" if len(member._values) < len(self._objects) else ""
            fields.append(f"{key[:_MAX_KEY_LENGTH]}{optional}: {member.shape(depth - 1)}")
        if len(self._keys) > _MAX_KEYS:
            fields.append("...")
        return "{" + ", ".join(fields) + "}"
