import asyncio
import json
import re
import sys

import pytest
from conformance.client import play
from conformance.suite import LEGACY, MODERN, required, score_client

# The suite starts a command for each scenario, all at once. This one hands its scenario to the test's own process,
# which plays them in turn and imports the client once.
RELAY = """
import os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as line:
    words = os.environ["MCP_CONFORMANCE_SCENARIO"], sys.argv[2], os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")
    line.sendall(" ".join(words).encode() + b"\\n")
    line.recv(1)
"""
# Where a conforming client gives up, and what ours says.
REFUSALS = {
    "auth/scope-retry-limit": "more scopes|410",  # Its server gives up too, after three requests.
    "auth/resource-mismatch": "different resource",
    "auth/iss-supported-missing": "no iss",
    "auth/iss-wrong-issuer": "iss is not",
    "auth/iss-unexpected": "iss is not",
    "auth/iss-normalized": "iss is not",
    "auth/metadata-issuer-mismatch": "different issuer",
}


@pytest.mark.parametrize(("revision", "count"), [(LEGACY, 18), (MODERN, 32)])
async def test_our_client_passes_every_required_scenario(revision, count, tmp_path):
    scenarios, turn, errors = required("client", revision), asyncio.Lock(), {}

    async def take(reader, writer):
        scenario, url, context = (await reader.readline()).decode().split(" ", 2)
        try:
            if scenario in scenarios:
                async with turn:
                    await play(scenario, url, json.loads(context))
        except Exception as error:
            errors[scenario] = str(error)
        writer.close()

    (relay := tmp_path / "relay.py").write_text(RELAY)
    async with await asyncio.start_server(take, "127.0.0.1") as server:
        command = f"{sys.executable} -S {relay} {server.sockets[0].getsockname()[1]}"
        score = await asyncio.to_thread(score_client, command, revision, tmp_path)

    assert score.failed == {}
    assert len(score.passed) == count
    reports = [file.read_text() for each in scenarios for file in tmp_path.glob(f"{each}-2*/checks.json")]
    assert [check["id"] for each in reports for check in json.loads(each) if check["status"] == "WARNING"] == []
    assert errors.keys() == REFUSALS.keys() & scenarios, errors
    assert all(re.search(REFUSALS[scenario], error) for scenario, error in errors.items()), errors
