"""HTTP/1.1 on our own connections, with both parsers, over real sockets. h11 reads the responses."""

import asyncio
import json
import random
import re
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context

import h11
import pytest

from toolbus.server import http_connection
from toolbus.server.asgi import respond
from toolbus.server.connection_table import ConnectionTable
from toolbus.server.http_connection import MAX_PIPELINED, HttpConnection, Port
from toolbus.server.http_parser import H11Parser, HttptoolsParser
from toolbus.server.memory_budget import MemoryBudget

earlier_path = ContextVar("earlier_path", default=None)


@pytest.fixture(params=[HttptoolsParser, H11Parser], autouse=True)
def parser(request, monkeypatch):
    monkeypatch.setattr(http_connection, "new_parser", request.param)


async def read_body(exchange):
    body = exchange.whole_body
    if body is not None:
        return body
    body = b""
    while (event := await exchange.receive())["type"] == "http.request":
        body += event["body"]
        if not event["more_body"]:
            return body
    return None


async def describe(exchange):
    """Answers with what it received. The path chooses how."""
    leaked = earlier_path.get()
    earlier_path.set(exchange.head.path)
    if exchange.head.path == "/refuse":
        return await respond(exchange.send, 403, {})
    if exchange.head.path == "/fail":
        raise ValueError("A fault of the handler.")
    if exchange.head.path == "/split":
        return await respond(exchange.send, 200, {}, [(b"location", b"/\r\nset-cookie: a=b")])
    body = await read_body(exchange)
    if body is None:
        return
    names = sorted(name.decode() for name, _ in exchange.scope["headers"])
    reply = {"path": exchange.head.path, "body": body.decode(), "names": names, "leaked": leaked}
    if exchange.head.path == "/stream":
        await exchange.send({"type": "http.response.start", "status": 200})
        data = json.dumps(reply).encode()
        for piece in (data[:5], b"", data[5:]):
            await exchange.send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await exchange.send({"type": "http.response.body"})
    elif not exchange.reply_json(reply):
        await respond(exchange.send, 200, reply)


@asynccontextmanager
async def listening():
    port = Port(describe, MemoryBudget(None), ConnectionTable(), 30, copy_context())
    async with await asyncio.get_running_loop().create_server(lambda: HttpConnection(port), "127.0.0.1") as server:
        yield server.sockets[0].getsockname()
        async with asyncio.timeout(10):
            while port.connections or port.tasks:
                await asyncio.sleep(0.005)


async def converse(address, *pieces):
    """Send the pieces, and return all that comes until the server closes."""
    reader, writer = await asyncio.open_connection(*address)
    reading = asyncio.create_task(reader.read())
    for piece in pieces:
        writer.write(piece)
        await writer.drain()
        await asyncio.sleep(0)
    try:
        return await asyncio.wait_for(reading, 10)
    finally:
        writer.close()


def responses(data):
    found = []
    while data:
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
        client.receive_data(data)
        client.receive_data(b"")
        status = client.next_event().status_code
        body = b""
        while isinstance(event := client.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage)
        found.append((status, body))
        data = client.trailing_data[0]
    return found


def post(path, body=b"", *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


LAST = post("/last", b"", "Connection: close")


def random_request(rng):
    """Return a request, and the status and JSON that must answer it."""
    path = rng.choice(["/mcp", "/stream", "/refuse", "/a%20b?c=d"])
    body = "".join(rng.choices("ab\r\n0:", k=rng.choice([0, 1, 50, 70_000])))
    names = ["host"]
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n"
    if rng.random() < 0.2:
        head += "Connection: Upgrade\r\nUpgrade: h2c\r\n"
        names.append("connection")
    if rng.random() < 0.5:
        names.append("content-length")
        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    else:
        names.append("transfer-encoding")
        cut = rng.randint(0, len(body))
        chunks = "".join(f"{len(chunk):x}\r\n{chunk}\r\n" for chunk in (body[:cut], body[cut:]) if chunk)
        trailer = rng.choice(["", "Authorization: Bearer of-a-trailer\r\n"])
        request = f"{head}Transfer-Encoding: chunked\r\n\r\n{chunks}0\r\n{trailer}\r\n"
    if path == "/refuse":
        return request.encode(), (403, {})
    decoded = path.partition("?")[0].replace("%20", " ")
    return request.encode(), (200, {"path": decoded, "body": body, "names": sorted(names), "leaked": None})


def random_pieces(rng, data):
    cuts = sorted(rng.choices(range(len(data)), k=rng.choice([0, 3, 30])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def as_json(status, body):
    value = json.loads(body)
    if "upgrade" in value.get("names", ()):  # Only one of the parsers passes that header on.
        value["names"].remove("upgrade")
    return status, value


async def test_each_request_gets_its_own_reply_however_the_bytes_are_cut():
    rng = random.Random(1)
    async with listening() as address:
        for _ in range(100):
            requests, expected = zip(*(random_request(rng) for _ in range(rng.randint(1, 6))), strict=True)
            *got, last = responses(await converse(address, *random_pieces(rng, b"".join(requests) + LAST)))
            assert [as_json(*each) for each in got] == list(expected)
            assert as_json(*last)[1]["path"] == "/last"


async def one_by_one(address, requests):
    """Send each request in one piece, once the one before it has been answered."""
    reader, writer = await asyncio.open_connection(*address)
    replies = []
    for request in requests:
        writer.write(request)
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        replies.append(as_json(int(head[9:12]), body))
    writer.close()
    return replies


async def test_a_repeated_head_gets_the_same_answer_as_a_new_one():
    rng = random.Random(3)
    requests = []
    expected = []
    for _ in range(400):
        path = rng.choice(["/mcp", "/other"])
        body = "x" * rng.choice([0, 1, 2, 12, 120]) + rng.choice(["", "\r\n\r\n"])
        length = rng.choice(["Content-Length: {}", "content-length: {}", "CONTENT-LENGTH: {}", "Content-Length:{}"])
        lines = ["Host: x", length.format(len(body)), *rng.choice([[], ["Strength: 1"], ["Strength: 12"]])]
        rng.shuffle(lines)
        requests.append("\r\n".join([f"POST {path} HTTP/1.1", *lines, "", body]).encode())
        names = sorted(line.partition(":")[0].lower() for line in lines)
        expected.append((200, {"path": path, "body": body, "names": names, "leaked": None}))
    async with listening() as address:
        assert await one_by_one(address, requests) == expected


async def test_a_known_head_does_not_change_where_a_request_ends():
    known = post("/mcp", b"ab")
    async with listening() as address:
        await one_by_one(address, [known])
        for pieces, bodies in [
            ([known[:-1], b"c", LAST], ["ac", ""]),
            ([known[:-2], b"cd", LAST], ["cd", ""]),
            ([known[:-2], b"c", b"d" + known, LAST], ["cd", "ab", ""]),
            ([known[:-3], b"\ncd", LAST], ["cd", ""]),
            ([known + known, LAST], ["ab", "ab", ""]),
            ([post("/mcp", known)[: -len(known)], known, LAST], [known.decode(), ""]),
        ]:
            got = responses(await converse(address, *pieces))
            assert [json.loads(body)["body"] for _, body in got] == bodies
        for length in (b"", b"ength: ", b"ength: +2", b"ength: 0_2", b"ength: 2\nA b"):
            refused = await converse(address, known.replace(b"ength: 2", length))
            assert [status for status, _ in responses(refused)] == [400]


async def test_damaged_or_unfinished_requests_leave_nothing_behind_and_spare_earlier_ones(caplog):
    rng = random.Random(2)
    async with listening() as address:
        for _ in range(200):
            first, expected = random_request(rng)
            damaged = bytearray(post("/mcp", b"{}") if rng.random() < 0.5 else random_request(rng)[0])
            for _ in range(rng.randint(0, 3)):
                damaged[rng.randrange(min(len(damaged), 120))] = rng.choice(b"\0\r\n :9z")
            reader, writer = await asyncio.open_connection(*address)
            writer.write(first + damaged[: rng.choice([rng.randrange(len(damaged)), 200])])
            assert await reader.readexactly(12) == b"HTTP/1.1 %d" % expected[0]
            writer.close()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 a TLS greeting\r\n\r\n",
        b"POST /mcp HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"POST /mcp HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\n{}",
        b"POST /mcp HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n",
        b"GET http://[/ HTTP/1.1\r\nHost: x\r\n\r\n",
    ],
)
async def test_bad_http_is_refused_after_the_replies_that_are_due(request_bytes):
    async with listening() as address:
        got = responses(await converse(address, post("/stream", b"first") + request_bytes))
    assert [status for status, _ in got] == [200, 400]
    assert b"not a valid HTTP request" in got[1][1]


async def test_too_many_pipelined_requests_end_with_a_reply_that_closes():
    async with listening() as address:
        data = await converse(address, post("/mcp") * (MAX_PIPELINED + 50))
    assert len(responses(data)) == MAX_PIPELINED + 1
    assert data.count(b"connection: close") == 1


async def test_a_client_that_awaits_continue_is_told_only_if_its_body_is_wanted():
    async with listening() as address:
        for path, first_line in (("/mcp", b"HTTP/1.1 100 Continue\r\n"), ("/refuse", b"HTTP/1.1 403 Forbidden\r\n")):
            reader, writer = await asyncio.open_connection(*address)
            writer.write(post(path, b"{}", "Expect: 100-continue")[:-2])
            assert await reader.readline() == first_line
            writer.close()


async def test_a_refusal_reaches_a_client_that_is_still_sending_and_asked_to_close():
    async with listening() as address:
        data = await converse(address, post("/refuse", bytes(2**23), "Connection: close"))
    assert responses(data) == [(403, b"{}")]


@pytest.mark.parametrize("path", ["/fail", "/split"])
async def test_a_fault_of_the_handler_gives_500(path):
    async with listening() as address:
        data = await converse(address, post(path))
    assert [status for status, _ in responses(data)] == [500]
    assert b"set-cookie" not in data


async def test_head_has_no_body_and_http_1_0_has_no_chunks():
    async with listening() as address:
        head = await converse(address, b"HEAD /refuse HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        old = await converse(address, b"GET /stream HTTP/1.0\r\n\r\n")
    assert head.endswith(b"content-length: 2\r\nconnection: close\r\n\r\n")
    assert json.loads(old.partition(b"\r\n\r\n")[2])["path"] == "/stream"
