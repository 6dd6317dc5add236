"""What `toolbus serve` tells a person to paste."""

import json
import subprocess

from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from support import serving


async def test_the_command_works_from_the_very_file_that_it_serves(tmp_path):
    config, servers = tmp_path / "claude_desktop_config.json", {"device": {"builtin": "device"}}
    config.write_text(json.dumps({"mcpServers": servers}))
    with serving(config.name, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        entry = json.loads(next(line for line in process.stderr if line.startswith('{"command"')))
    config.write_text(json.dumps({"mcpServers": servers | {"toolbus": entry}}))
    with (tmp_path / "stderr").open("w") as log:
        async with Client(stdio_client(StdioServerParameters(**entry), log)) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
    assert "device__get_device_info" in names and all(name.startswith("device__") for name in names)
