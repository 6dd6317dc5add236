"""The server of `upstream.py` with no web framework, so that it costs still less: `remote_upstream.py TOOLS PORT FORM`.

The form of its replies is `json` or `events`. An event stream is written as the official SDKs write it: the head,
the event and the stream's end each by themselves.
"""

import asyncio
import sys
from email.utils import formatdate

import httptools
import uvloop
from upstream import answer

HEAD = b"HTTP/1.1 200 OK\r\ndate: %b\r\nserver: bench\r\n" % formatdate(usegmt=True).encode()
JSON = HEAD + b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
STREAM = HEAD + (
    b"cache-control: no-cache, no-transform\r\nconnection: keep-alive\r\ncontent-type: text/event-stream\r\n"
    b"x-accel-buffering: no\r\ntransfer-encoding: chunked\r\n\r\n"
)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parts = []
        self.on_body = self.parts.append
        self.parser = httptools.HttpRequestParser(self)
        transport.set_write_buffer_limits(0)  # Or else uvloop would join the writes.

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_complete(self):
        is_post = self.parser.get_method() == b"POST"
        body = answer(b"".join(self.parts)).rstrip() if is_post else b""
        self.parts.clear()
        if not body:
            status = b"202 Accepted" if is_post else b"405 Method Not Allowed"
            self.transport.write(b"HTTP/1.1 %b\r\ncontent-length: 0\r\n\r\n" % status)
        elif sys.argv[3] == "json":
            self.transport.write(JSON % (len(body), body))
        else:
            event = b"event: message\r\ndata: %b\r\n\r\n" % body
            for piece in (STREAM, b"%x\r\n%b\r\n" % (len(event), event), b"0\r\n\r\n"):
                self.transport.write(piece)


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", int(sys.argv[2]), backlog=2048)
    await server.serve_forever()


uvloop.run(main())
