"""A server that reads, writes, connects and starts programs as it is asked, and returns what happened."""

import os
import socket
import subprocess
import urllib.request
from pathlib import Path

from toolbus import Server

server = Server("confined")


@server.tool
def attempt(action: str, target: str) -> str:
    try:
        if action == "read":
            return Path(target).read_text()
        if action == "write":
            Path(target).write_text("written")
        elif action == "fetch":
            return urllib.request.urlopen(f"http://{target}/", timeout=20).read().decode()
        elif action == "connect":
            socket.create_connection(("127.0.0.1", int(target)), timeout=20).close()
        elif action == "unix":
            socket.socket(socket.AF_UNIX).connect(target)
        elif action == "start":
            subprocess.Popen(["/bin/sleep", target])
        elif action == "variable":
            return os.environ[target]
    except OSError as error:
        return f"refused: {error}"
    return "done"


server.run()
