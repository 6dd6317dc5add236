"""What the device server adds to a device call that takes 200 ms, and how many round trips each tool makes.

The device is the tests' stand-in (mksh behind a stand-in hdc server), which takes 200 ms over each round trip and says
how long it was busy. The rest of a call's time is counted as ours, the client's HTTP included. The server is a process
of its own, with a bearer token. It speaks to hdc's socket: the hdc program's own start is not measured.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path[:1] = [str(Path(__file__).resolve().parent.parent / "tests")]  # This folder has a `device` too.

from device.standin.server import node, standin_hdc  # noqa: E402
from support import TOKEN, TOOLBUS, free_port, running  # noqa: E402

DEVICE_CALL = 0.2


def screen_of(elements):
    """As verbose as a real layout: about 600 bytes an element."""
    padding = {f"attribute{n}": "false" for n in range(22)}
    rows = (node((0, n, 1260, n + 9), type="Text", text=f"Row {n}", **padding) for n in range(1, elements))
    return json.dumps(node((0, 0, 1260, 2720), *rows))


CASES = [
    ("get_device_info", "get_device_info", {}, {}),
    ("tap at a point", "tap", {"at": [5, 5]}, {}),
    ("tap an element, of 100", "tap", {"element": {"text": "Row 50"}}, {"layout": screen_of(100)}),
    ("get_layout, 100 elements", "get_layout", {}, {"layout": screen_of(100)}),
    ("get_layout, 1,000 elements", "get_layout", {}, {"layout": screen_of(1000)}),
    ("screenshot, 300 kB", "screenshot", {}, {"picture": "x" * 300_000}),
]


def call(connection, tool, arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    connection.request("POST", "/mcp", json.dumps(message), {"Authorization": f"Bearer {TOKEN}"})
    return connection.getresponse().read()


def main(calls):
    with tempfile.TemporaryDirectory() as folder, standin_hdc(Path(folder)) as hdc:
        phone, port = hdc.plug("A"), free_port()
        command = TOOLBUS, "device", "--hdc-port", hdc.port, "--allow-control", "--port", port
        with running(*command, port=port, stderr=subprocess.DEVNULL):
            connection, hdc.latency = http.client.HTTPConnection("127.0.0.1", port), DEVICE_CALL
            print(f"{'':28}{'trips':>6}{'added ms':>10}{'of device time':>16}")
            for name, tool, arguments, files in CASES:
                phone.set(**files)
                added, trips = [], phone.trips
                for _ in range(calls):
                    start, busy = time.perf_counter(), hdc.busy
                    reply = call(connection, tool, arguments)
                    added.append(time.perf_counter() - start - (hdc.busy - busy))
                    assert not json.loads(reply)["result"].get("isError"), reply
                trips, median = (phone.trips - trips) / calls, statistics.median(added)
                print(f"{name:28}{trips:6g}{median * 1000:10.2f}{median / (trips * DEVICE_CALL):16.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=15, help="of each kind; the median is shown")
    main(parser.parse_args().calls)
