"""A stand-in for the hdc program, and the framing that it shares with the stand-in server. It always exits with 0."""

import os
import socket
import sys


def send(connection, payload):
    connection.sendall(len(payload).to_bytes(4) + payload)


def receive(stream):
    size = stream.read(4)
    return stream.read(int.from_bytes(size)) if size else None


def client(arguments):
    key, words = (arguments[1], arguments[2:]) if arguments[0] == "-t" else ("", arguments)
    assert sys.stdin.read() == ""  # The real one would swallow a stdio server's requests.
    try:
        connection = socket.create_connection(("127.0.0.1", int(os.environ["OHOS_HDC_SERVER_PORT"])))
    except ConnectionError:
        return print("Connect server failed", file=sys.stderr)
    stream = connection.makefile("rb")
    hello = receive(stream)
    send(connection, hello[:12] + key.encode().ljust(32, b"\0") + hello[44:])
    send(connection, os.fsencode(" ".join(f'"{word}"' if " " in word else word for word in words)) + b"\0")
    while (frame := receive(stream)) is not None:
        sys.stdout.buffer.write(frame)


if __name__ == "__main__":
    client(sys.argv[1:])
