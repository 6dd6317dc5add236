"""Listings, and web servers on loopback that stand in for other people's registries."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WEATHER = str(Path(__file__).with_name("weather.py"))


def listing(name="com.example/weather", version="1.0.0", **keys):
    return {"name": name, "version": version, "description": "A server for tests", **keys}


def package(kind="npm", identifier="weather", version="1.0.0", **keys):
    return {"registryType": kind, "identifier": identifier, "version": version, "transport": {"type": "stdio"}, **keys}


def remote(url, **keys):
    return {"type": "streamable-http", "url": url, **keys}


def with_tools(document, **described):
    tools = [{"name": name, "description": text, "inputSchema": {"type": "object"}} for name, text in described.items()]
    return document | {"_meta": {"toolbus/tools": tools}}


@contextlib.contextmanager
def website(answer):
    """`answer(path)` gives JSON, bytes, a status and JSON, None for 404, or an address to redirect to.
    It has `url` and `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append((self.path, self.headers.get("authorization")))
            reply = answer(self.path)
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            body = reply if isinstance(reply, bytes) else json.dumps(reply or {"detail": "Not found"}).encode()
            self.send_response(404 if reply is None else 307 if isinstance(reply, str) else status)
            if isinstance(reply, str):
                self.send_header("location", reply)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url, site.asked = f"http://127.0.0.1:{site.server_port}", []
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
