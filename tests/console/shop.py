"""A server for the console to show, with a tool for each thing that a page must handle."""

import asyncio
import base64
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toolbus import Context, Image, Server, ToolError

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b id="injected">bold</b>'
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
server, orders = Server("shop"), []


@dataclass
class Address:
    city: str
    floor: int = 0


@server.tool(read_only=True)
async def price(item: str) -> dict:
    """The price of an item, in cents."""
    if item not in ("tea", "jam"):
        raise ToolError(f"There is no {item}. We have tea and jam.")
    return {"item": item, "cents": 100 * len(item)}


@server.tool
async def order(item: str, count: int = 1) -> str:
    """Buy an item."""
    orders.append(item)
    return f"Ordered {count} {item}. That is order {len(orders)}."


@server.tool(read_only=True)
async def quote(to: Address, speed: Literal["slow", "fast"], items: list[str], gift: bool = False) -> str:
    """What a delivery would cost."""
    return f"{to.city}/{to.floor} {speed} {items} {gift}"


@server.tool(read_only=True)
async def photo() -> Image:
    """A picture of the shop window."""
    return Image(base64.b64decode(PIXEL))


@server.tool(read_only=True)
async def wait_for(file: str) -> str:
    """Answers once a file exists."""
    while not Path(file).exists():
        await asyncio.sleep(0.02)
    return "It is there."


@server.tool
async def discount(code: str) -> str:
    """Apply a discount. Using it makes the shop ask for more next time."""

    def stricter(code: str, member: int) -> str:
        """Apply a member's discount."""
        return "Applied."

    server.remove("discount")
    server.add_tool(stricter, name="discount")
    return "Applied."


@server.tool
async def deliver(ctx: Context) -> str:
    """Deliver an order, asking where to."""
    answers = [await ctx.elicit(MARKUP, Address), await ctx.elicit("And where else?", Address)]
    return f"{answers[0].data.city}/{answers[0].data.floor}, then {answers[1].action}"


@server.prompt
def greeting(name: str) -> str:
    """Greet a customer."""
    return f"Say hello to {name}."


@server.resource("shop://hours")
def hours() -> str:
    """When the shop is open."""
    return "Nine to five."


if __name__ == "__main__":
    print(f"The shop is open. {MARKUP}", file=sys.stderr)
    server.run()
