"""The server that the tests publish: on stdio, or over HTTP with a port."""

import asyncio
import sys

from toolbus import Server, ToolError

server = Server("weather")


@server.tool(read_only=True)
async def forecast(city: str, seconds: float = 0) -> str:
    """Say whether it will rain tomorrow in a city.

    Args:
        city: Its name.
        seconds: How long to think.
    """
    await asyncio.sleep(seconds)
    if city == "Atlantis":
        raise ToolError("It has sunk.")
    return f"Rain in {city}"


@server.tool
def units() -> str:
    return "metric"


if __name__ == "__main__":
    server.run("http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
