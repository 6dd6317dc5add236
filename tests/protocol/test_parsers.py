"""Properties of the parsers: framing, events, JSON, headers and templates."""

import json
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from toolbus import McpError
from toolbus.protocol import messages
from toolbus.protocol.framing import Events, Lines
from toolbus.protocol.headers import check_param_headers, header_params_of, param_headers
from toolbus.protocol.json import canonical, decode, encode
from toolbus.protocol.schema import Schema
from toolbus.protocol.uri_template import UriTemplate

KEYS = st.sampled_from(["jsonrpc", "id", "method", "params", "_meta", "result", "properties", "x-mcp-header", "type"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    LEAVES | st.just("2.0"), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=15
)
CUTS = st.lists(st.integers(0, 200))


def fed(parser, data, cuts):
    ends = [0, *sorted(cuts), len(data) + 200]
    return [each for start, end in pairwise(ends) for each in parser.feed(data[start:end])]


@given(st.lists(st.binary(max_size=30).map(lambda line: line.replace(b"\n", b""))), CUTS)
def test_lines_are_the_same_however_they_are_cut(lines, cuts):
    data = b"".join(line + b"\n" for line in lines)
    assert fed(Lines(limit=20), data, cuts) == [line if len(line) <= 20 else None for line in lines]


@given(st.lists(st.lists(st.text("ab: é"), min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), CUTS)
def test_events_are_the_same_however_they_are_cut(events, end, cuts):
    data = "".join(f": comment{end}" + "".join(f"data: {line}{end}" for line in lines) + end for lines in events)
    assert fed(Events(), data.encode(), cuts) == [("message", "\n".join(lines).encode()) for lines in events]


FIELDS = st.sampled_from([b"event: message", b"event: other", b"data: a", b"data: ", b"data:b", b"id: 1", b": c", b""])
LINES = st.tuples(FIELDS, st.sampled_from([b"\n", b"\r\n", b"\r", b"\n\n", b"\r\n\r\n", b""])).map(b"".join)


@given(st.lists(st.lists(LINES, max_size=3).map(b"".join)))
@example([b"event: other\n", b"data: a\n\n", b"data: a\n", b"data: a\r\n\r\n", b"data: a\rdata: a\n\n"])
def test_whole_events_are_read_as_they_are_byte_by_byte(chunks):
    whole = Events()
    single = Events()
    found = [each for chunk in chunks for each in whole.feed(chunk)]
    assert found == [each for byte in b"".join(chunks) for each in single.feed(bytes([byte]))]
    assert whole.last_id == single.last_id


@pytest.mark.parametrize("stream", [b"data: " + b"x" * 101 + b"\n", b"data: x\n" * 200, b"data\n" * 200])
def test_an_event_past_the_limit_is_refused(stream):
    with pytest.raises(ValueError, match="over 100 bytes"):
        Events(limit=100).feed(stream + b"\n")


@pytest.mark.parametrize("stream", [b"data: " + b"x" * 101, b"data: " + b"x" * 60 + b"\ndata: " + b"x" * 60])
def test_an_event_is_refused_before_its_line_ends(stream):
    with pytest.raises(ValueError, match="over 100 bytes"):
        Events(limit=100).feed(stream)


def test_a_line_is_refused_once_and_before_it_ends():
    lines = Lines(limit=5)
    assert [lines.feed(chunk) for chunk in (b"1234", b"56", b"789", b"0\nnext\n")] == [[], [None], [], [b"next"]]


@given(VALUES)
def test_json_comes_back_as_it_went(value):
    assert decode(encode(value)) == value == decode(json.dumps(value).encode())


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?", fullmatch=True))
def test_numbers_keep_their_value(text):
    assert Decimal(encode(decode(text.encode())).decode()) == Decimal(text)


@given(st.text(st.sampled_from(["\ud83d", "\ude00", "\\", "u", "d83d", '"']).map(lambda each: each[0])))
@example("\\ud83d\ud83d")
def test_half_an_emoji_is_replaced_and_nothing_else(text):
    assert decode(json.dumps(text).encode()) == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@given(st.binary() | VALUES.map(encode))
def test_any_bytes_are_a_message_or_a_protocol_error(data):
    try:
        messages.check(message := messages.parse(data))
    except McpError as error:
        assert error.code in (-32700, -32600, -32602)
    else:
        assert message["jsonrpc"] == "2.0"


@given(st.text() | st.integers() | st.booleans() | st.just("=?base64?eA==?="), st.text())
def test_a_header_repeats_its_argument_and_no_other(value, other):
    marks = header_params_of({"properties": {"a": {"properties": {"b": {"type": "string", "x-mcp-header": "B"}}}}})
    headers = {name.encode(): text.encode("ascii") for name, text in param_headers(marks, {"a": {"b": value}}).items()}
    assert all(text.decode().isprintable() and text == text.strip() for text in headers.values())
    check_param_headers(marks, {"a": {"b": value}}, headers)
    if isinstance(value, str) and other != value:
        with pytest.raises(McpError):
            check_param_headers(marks, {"a": {"b": other}}, headers)


@given(st.dictionaries(KEYS, VALUES))
def test_any_schema_has_marks_or_is_refused(schema):
    with suppress(ValueError):
        assert all(name.startswith("mcp-param-") for name in header_params_of(schema))


@given(st.text(min_size=1), st.lists(st.text(min_size=1), min_size=1), st.text())
def test_a_template_reads_what_was_put_in(name, path, query):
    uri = (
        f"x://{quote(name, safe='')}/files/{'/'.join(quote(each, safe='') for each in path)}?q={quote(query, safe='')}"
    )
    assert UriTemplate("x://{name}/files/{+path}{?q,n}").match(uri) == {
        "name": name,
        "path": "/".join(path),
        "q": query,
    }


@given(st.text("{}+/?*,a"), st.text("/?a,"))
def test_any_template_matches_or_does_not(template, uri):
    parsed = UriTemplate(template)
    assert set(parsed.match(uri) or ()) <= set(parsed.names)


def test_an_event_that_was_cut_off_is_asked_for_again():
    events = Events()
    assert events.feed(b'id: 1\ndata: a\n\nid: 2\ndata: {"cut') == [("message", b"a")]
    events.reconnect()
    assert (events.last_id, events.feed(b"data: b\n\n"), events.last_id) == ("1", [("message", b"b")], "1")


def test_what_can_be_read_can_be_written_from_deeper_in_the_stack():
    def from_below(levels, value):
        return from_below(levels - 1, value) if levels else (encode(value), canonical(value))

    text = b"[" * 900 + b"]" * 900
    assert from_below(200, decode(text)) == (text, text)


def test_a_problem_deep_in_a_recursive_union_is_named():
    arms = [{"type": "object", "properties": {"of": {"$ref": "#/$defs/rule"}}, "title": name} for name in "ab"]
    schema, value = Schema({"properties": {"of": {"$ref": "#/$defs/rule"}}, "$defs": {"rule": {"anyOf": arms}}}), 1
    for _ in range(60):
        value = {"of": value}
    [problem] = schema.problems(value)
    assert problem.startswith("of: ") and "must fit one of [{" in problem


@pytest.mark.parametrize(("size", "named"), [(1000, 5), (1_000_000, 1)])
def test_of_a_large_value_only_the_first_problem_is_named(size, named):
    problems = Schema({"items": {"type": "string"}}).problems([1] * size)
    assert problems == [f'{at}: 1 is not of type "string"' for at in range(named)]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": "^(a+)+$"}, b'"%b!"' % (b"a" * 100)),
        ({"pattern": r"^(?=a)(a+)+\1$"}, b'"%b!"' % (b"a" * 100)),
        ({"maximum": 5}, b"1e999999999"),
        ({"multipleOf": 0.1}, b"1e-999999999"),
        ({"oneOf": [{}, {}]}, b"1"),
    ],
)
def test_a_check_that_could_take_for_ever_ends(schema, text):
    assert len(Schema(schema).problems(decode(text))) == 1
