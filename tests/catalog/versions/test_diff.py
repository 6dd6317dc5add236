import copy
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from toolbus.catalog.versions.diff import graded, with_text_of

TEXT, WHOLE, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
REF = {"$ref": "#/$defs/it"}


def obj(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tool(schema, **fields):
    return {"name": "t", "inputSchema": schema, **fields}


def through(schema):
    """As an argument, behind a reference, in a list."""
    return obj(a={"type": "array", "items": REF}) | {"$defs": {"it": schema}}


def tagged(tag, **more):
    return obj("kind", kind={"const": tag}, **more)


def grade(old, new):
    return graded("t", tool(old), tool(new))["grade"]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (WHOLE, NUMBER),
        (TEXT, {"anyOf": [TEXT, NULL]}),
        (TEXT, {"type": ["string", "null"]}),
        (TEXT, True),
        ({"enum": ["a"]}, {"enum": ["a", "b"]}),
        ({"const": "a"}, TEXT),
        ({"enum": [1]}, {"enum": [1, True]}),
        (WHOLE | {"maximum": 5}, WHOLE | {"maximum": 6}),
        (NUMBER | {"exclusiveMinimum": 0}, NUMBER | {"minimum": 0}),
        (TEXT | {"pattern": "^a"}, TEXT),
        (TEXT | {"format": "date"}, TEXT),
        (obj("x", x=TEXT), obj(x=TEXT)),
        (obj(x=TEXT), obj(x=TEXT, y=WHOLE)),
        (obj(x=TEXT) | {"additionalProperties": False}, obj(x=TEXT)),
        (obj(next=REF, x=WHOLE), obj(next=REF, x=NUMBER)),
        ({"anyOf": [obj("x", x=WHOLE), obj("y", y=TEXT)]}, {"anyOf": [obj("y", y=TEXT), obj("x", x=NUMBER)]}),
        ({"oneOf": [tagged("a"), tagged("b")]}, {"oneOf": [tagged("a", x=TEXT), tagged("b"), tagged("c")]}),
    ],
)
def test_widening_is_compatible_and_narrowing_is_breaking(narrow, wide):
    for place in (lambda schema: obj(a=schema) | {"$defs": {"it": schema}}, through):
        assert grade(place(narrow), place(wide)) == "compatible"
        assert grade(place(wide), place(narrow)) == "breaking"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"not": WHOLE}, {"not": NUMBER}),
        ({"oneOf": [WHOLE, TEXT]}, {"oneOf": [WHOLE, TEXT, NUMBER]}),
        ({"type": "object"}, obj(x=TEXT)),
        (obj() | {"additionalProperties": True}, obj(x=TEXT)),
        (obj("x"), obj("x", x=TEXT)),
        ({"allOf": [obj(x=TEXT), obj(y=TEXT)]}, {"allOf": [obj(x=TEXT, y=WHOLE), obj(y=TEXT)]}),
        ({"const": 1}, {"const": True}),
        (obj(description=TEXT), obj(description=WHOLE)),
        ({"const": {"title": "a"}}, {"const": {"title": "b"}}),
        ({"type": "boolean", "default": True}, {"type": "boolean", "default": False}),
        ({"$ref": "urn:a"}, {"$ref": "urn:b"}),
        (TEXT, {"$ref": "#/nowhere"}),
        (TEXT, REF),
        (TEXT, {"type": 7, "minLength": "x"}),
    ],
)
def test_what_cannot_be_shown_compatible_is_breaking(old, new):
    assert grade(through(old), through(new)) == "breaking"


def test_the_same_meaning_in_other_words_is_compatible():
    item = obj("x", x=TEXT | {"description": "An x."})
    assert grade(obj(a={"type": "array", "items": item}), through(item)) == "compatible"
    assert grade({"type": "object"}, obj(x=TEXT)) == "compatible"
    assert grade(obj(x=TEXT) | {"$schema": "http://json-schema.org/draft-07/schema#"}, obj(x=TEXT)) == "compatible"
    assert graded("t", tool(obj(x=TEXT, y=TEXT)), tool(obj(y=TEXT, x=TEXT))) is None


def test_each_difference_is_named_and_the_gravest_decides():
    old = tool(through(obj(x={"enum": ["a", "b"]}, y=TEXT)), description="Reads.")
    new = tool(through(obj("z", x={"enum": ["a"]}, z=TEXT, w=TEXT)), annotations={"readOnlyHint": True})
    change = graded("t", old, new)
    assert (change["grade"], change["claims"]) == ("breaking", ["readOnlyHint"])
    assert [f"{each['grade']}: {each['what']}" for each in change["differences"]] == [
        "breaking: a[].z is now required",
        "breaking: a[].y was removed",
        'breaking: a[].x no longer takes "b"',
        "reworded: description was removed",
        "reworded: readOnlyHint is now true",
        "compatible: a[].z was added",
        "compatible: a[].w was added",
    ]


def test_any_change_to_the_output_but_its_text_is_breaking():
    def graded_output(new):
        return graded("t", tool(obj(), outputSchema=obj(x=WHOLE)), tool(obj(), **new))["grade"]

    for changed in (obj(x=NUMBER), obj(x=WHOLE, y=TEXT), obj("x", x=WHOLE), obj()):
        assert graded_output({"outputSchema": changed}) == "breaking"
    assert graded_output({}) == "breaking"
    assert graded_output({"outputSchema": obj(x=WHOLE | {"title": "X"})}) == "reworded"


def test_locked_text_is_kept_wherever_new_text_is_put():
    locked = tool(through(obj(x=TEXT | {"description": "An x."})), description="Reads.")
    inner = obj(x=TEXT | {"description": "NEW", "examples": ["NEW"], "x-note": "NEW"}, y=TEXT | {"title": "NEW"})
    live = tool(through(inner), description="NEW", title="NEW", _meta={"a": "NEW"})
    assert graded("t", locked, live)["grade"] == "reworded"
    expected = tool(through(obj(x=TEXT | {"description": "An x."}, y=TEXT)), description="Reads.")
    assert with_text_of(locked, live) == expected


def test_a_schema_that_fans_out_or_nests_deeply_is_graded():
    def fanned(leaf):
        levels = {str(n): obj(**{name: {"$ref": f"#/$defs/{n + 1}"} for name in "abc"}) for n in range(40)}
        return obj(a={"$ref": "#/$defs/0"}) | {"$defs": levels | {"40": leaf}}

    def nested(leaf):
        for _ in range(400):
            leaf = obj(a=leaf)
        return leaf

    assert grade(fanned(WHOLE), fanned(NUMBER)) == "compatible"
    assert grade(nested(NUMBER), nested(WHOLE)) == "breaking"


NAMES, SCALARS = ["a", "b"], [None, True, 0, 1, 2, 1.5, "", "a", "bb"]
_FEW = [*SCALARS, [], {}, [1], ["a"], {"a": 1}, {"a": "a"}, {"b": None}]
VALUES = [
    *_FEW,
    *([one, other] for one in (1, "a") for other in _FEW),
    *({name: each} for name in NAMES for each in _FEW),
    *({"a": one, "b": other} for one in (1, "a", None) for other in SCALARS),
]
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
BOUNDS = [f"{end}{what}" for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")]


def keywords(inner):
    return st.one_of(
        st.tuples(st.just("type"), TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True)),
        st.tuples(st.just("enum"), st.lists(st.sampled_from(_FEW), min_size=1, max_size=3)),
        st.tuples(st.just("const"), st.sampled_from(_FEW)),
        st.tuples(st.sampled_from([*BOUNDS, "exclusiveMinimum", "exclusiveMaximum"]), st.integers(0, 2)),
        st.sampled_from([("pattern", "a"), ("pattern", "b"), ("multipleOf", 2), ("uniqueItems", True)]),
        st.tuples(st.just("required"), st.lists(st.sampled_from(NAMES), unique=True)),
        st.tuples(st.sampled_from(["properties"] * 3 + ["patternProperties"]), named(inner)),
        st.tuples(st.sampled_from(["items", "additionalProperties", "not", "if", "then", "contains"]), inner),
        st.tuples(st.sampled_from(["anyOf", "oneOf", "allOf", "prefixItems"]), st.lists(inner, min_size=1, max_size=3)),
    )


def named(inner):
    return st.dictionaries(st.sampled_from(NAMES), inner)


LEAVES = st.booleans() | TYPES.map(lambda name: {"type": name}) | st.builds(lambda: obj(a=dict(REF)))
SCHEMAS = st.recursive(LEAVES, lambda inner: st.lists(keywords(inner), max_size=3).map(dict), max_leaves=6)


def nodes(schema):
    """Every schema in it that is an object."""
    if isinstance(schema, dict):
        yield schema
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword not in ("const", "enum"):
            held = value.values() if keyword in ("properties", "patternProperties") else value
            for each in [held] if isinstance(held, dict | str | int) else held:
                yield from nodes(each)


def named_only(schema):
    """What a caller sends: no property that an object leaves unnamed, unless it makes room for others."""
    schema = copy.deepcopy(schema)
    for node in list(nodes(schema)):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    return schema


@settings(max_examples=600)
@given(st.lists(keywords(SCHEMAS), min_size=1, max_size=3).map(dict), st.data())
def test_arguments_valid_before_a_compatible_change_are_valid_after_it(old, data):
    new = copy.deepcopy(old)
    node = data.draw(st.sampled_from(list(nodes(new))))
    if dropped := data.draw(st.sampled_from([None, *node])):
        del node[dropped]
    node.update(data.draw(st.lists(keywords(SCHEMAS), min_size=0 if dropped else 1, max_size=1)))
    before, after, sent = (obj("x", x=REF) | {"$defs": {"it": each}} for each in (old, new, named_only(old)))
    change = graded("t", tool(before), tool(after))
    event(change["grade"] if change else "unchanged")
    if change and change["grade"] != "breaking":
        # A validator other than the one that the bus uses is the judge.
        was, stays, is_sent = (jsonschema.Draft202012Validator(each).is_valid for each in (before, after, sent))
        arguments = ({"x": value} for value in VALUES)
        assert [each for each in arguments if not stays(each) and was(each) and is_sent(each)] == []


def test_a_bound_too_large_for_arithmetic_is_still_compared():
    short, vast = (tool(obj(a=TEXT | {"maxLength": most})) for most in (5, Decimal("1e999999999")))
    assert graded("t", short, vast)["grade"] == "compatible"
    assert graded("t", vast, short)["grade"] == "breaking"
