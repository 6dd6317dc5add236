"""Messages with long texts take quicker ways in and out, which must give what the usual ways give."""

import asyncio
import socket
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus.protocol.json import decode, encode
from toolbus.protocol.memory_cost import would_exceed
from toolbus.protocol.pieces import PIECE, TextPiece, pieces_of
from toolbus.server.line_pipe import LinePipe

LONG = "x" * 2**19
TEXTS = st.text('a"\\\né😀\ud83d', min_size=1, max_size=5).map(lambda text: text * (PIECE // len(text) + 2))
PARTS = TEXTS | st.sampled_from([None, 1, "short", Decimal("0.10000000000000000001")])
MESSAGES = st.recursive(PARTS, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=4)


def joined(pieces):
    return b"".join(piece.encoded() if isinstance(piece, TextPiece) else piece for piece in pieces)


@settings(max_examples=25, deadline=None)
@given(MESSAGES)
def test_pieces_add_up_to_the_message(message):
    assert joined(pieces_of(message)) == encode(message)


def test_pieces_hold_unparsed_parts_and_ignore_later_changes():
    message = {"content": msgspec.Raw(encode([LONG])), "text": LONG, "many": [LONG, *range(30)]}
    expected = encode(message)
    pieces = pieces_of(message)
    message["many"].clear()
    assert joined(pieces) == expected


@pytest.mark.parametrize(
    "value",
    [
        *(b"0.1234567890123456789012", b"1e400", b"1.0", b"-0", b"9" * 30, b"9" * 3999, b"9" * 5000, b"NaN"),
        *(rb'"\ud83d"', rb'"\ud83d\ude00"', rb'"a\"1.5"', rb'["\\",0.10000000000000000001,"\\"]', b'"\xff"', b'"\n"'),
        *(b'{"a":1,"a":2}', b"[" * 300 + b"]" * 300, b"[1,]", b'"', b"01", b"true"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_value_is_read_the_same_beside_a_long_text(value):
    def read(text):
        try:
            return repr(decode(b'["%b",%b]' % (text, value))[1])
        except ValueError:
            return "refused"

    assert read(LONG.encode()) == read(b"short")


def test_structure_beside_a_long_text_counts_against_the_memory_limit():
    assert not would_exceed(encode([LONG]), 2**23)
    assert would_exceed(encode([LONG, [{}] * 100_000]), 2**23)
    assert would_exceed(encode([LONG + "😀"]), 2**21)


@pytest.mark.parametrize("closes_at_once", [False, True])
async def test_messages_that_wait_for_a_reader_keep_their_order(closes_at_once):
    ours, theirs = socket.socketpair()
    _, pipe = await asyncio.get_running_loop().connect_accepted_socket(lambda: LinePipe(print), ours)
    reader, writer = await asyncio.open_connection(sock=theirs, limit=2**22)
    messages = [[number, LONG * (number % 3)] for number in range(12)]
    for message in messages:
        pipe.send(message)
    assert pipe.backlog > 10 * len(LONG)
    if closes_at_once:
        pipe.close()
    assert [decode(await reader.readline()) for _ in messages] == messages
    assert pipe.backlog == 0
    pipe.close()
    assert await reader.read() == b""
    writer.close()
