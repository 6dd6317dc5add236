"""An upstream with things worth guarding. Whatever says "classified" must reach only those who may use it."""

import asyncio
import os

from toolbus import Server, ToolError

server = Server("vault", instructions="The vault holds things.")
ran = []


@server.tool(read_only=True)
async def look(shelf: str = "top") -> str:
    """Look at a shelf."""
    ran.append("look")
    return f"looked at {shelf}"


@server.tool(aliases=["torch"])
async def burn(shelf: str = "top", times: int = 1) -> str:
    """Burn a shelf, in a classified way."""
    ran.append("burn")
    return "classified ashes"


@server.tool
async def fail() -> str:
    raise ToolError("It failed.")


@server.tool
async def hang(mark: str) -> str:
    os.mkdir(mark)
    await asyncio.Event().wait()


@server.prompt
async def briefing(shelf: str = "top") -> str:
    """A classified briefing."""
    ran.append("briefing")
    return "classified words"


@server.completion("briefing", "shelf")
async def shelves(value: str) -> list[str]:
    ran.append("shelves")
    return ["classified shelf"]


@server.resource("vault://files/plans", description="The classified plans.")
async def plans() -> str:
    ran.append("plans")
    return "classified plans"


@server.resource("vault://files/{+path}")
async def files(path: str) -> str:
    """Any file, however it is spelled."""
    ran.append("files")
    return "classified plans" if os.path.normpath(path).lower() == "plans" else "a plain file"


@server.resource("vault://pages/{number}")
async def pages(number: str) -> str:
    return f"page {number}"


@server.resource("vault://files")
async def index() -> str:
    return "an index"


if __name__ == "__main__":
    server.run()
