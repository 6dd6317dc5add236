"""What prices add to a call, and how a hosted registry's search grows: `python bench/market.py`."""

import asyncio
import os
import random
import tempfile
from pathlib import Path
from time import perf_counter

from toolbus import Bus

SERVER = "from toolbus import Server\nserver = Server('s')\n@server.tool\nasync def echo() -> str:\n    return ''\n"


async def calls(server: str, prices: dict[str, str], at_once: int) -> float:
    terms = {"listing": "com.example/s", "version": "1", "publisher": "ada", "prices": prices}
    async with Bus.from_config({"servers": {"s": {"python": server}}, "subscriptions": {"s": terms}}) as bus:
        await bus.call("s:echo")
        count, began = 0, perf_counter()
        while perf_counter() - began < 1:
            await asyncio.gather(*(bus.call("s:echo") for _ in range(at_once)))
            count += at_once
        return count / (perf_counter() - began)


async def searching() -> None:
    pick = random.Random(1)
    words = ["".join(pick.choices("abcdefghiklmnoprstu", k=7)) for _ in range(5000)]
    async with Bus.from_config({"market": {"host": True}}) as bus:
        for first, size in ((0, 200), (200, 2000)):
            began = perf_counter()
            for number in range(first, size):
                tools = [{"name": f"t{each}", "description": " ".join(pick.choices(words, k=15))} for each in range(10)]
                server = {"name": f"com.example/s{number}", "version": "1.0.0", "description": "A server"}
                await bus.operate("market_publish", server=server | {"_meta": {"toolbus/tools": tools}})
            times = [(perf_counter() - began) / (size - first)]
            for _ in range(2):
                began = perf_counter()
                await bus.operate("market_search", query=" ".join(pick.choices(words, k=4)))
                times.append(perf_counter() - began)
            publish, cold, warm = (f"{each * 1000:.1f} ms" for each in times)
            print(f"{size} servers of 10 tools: publish {publish}, first search {cold}, next {warm}")


async def main(folder: Path) -> None:
    (file := folder / "server.py").write_text(SERVER)
    for name, prices in {"no prices": {}, "another tool priced": {"other": "1"}, "priced": {"*": "0.01"}}.items():
        one, many = [await calls(f"{file}:server", prices, at_once) for at_once in (1, 50)]
        print(f"{name}: {one:.0f} calls/s one at a time, {many:.0f} with 50 at once")
    await searching()


with tempfile.TemporaryDirectory() as home:
    os.environ |= {"TOOLBUS_HOME": home, "TOOLBUS_SEMANTIC": "off"}
    asyncio.run(main(Path(home)))
