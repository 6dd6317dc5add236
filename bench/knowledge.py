"""The knowledge server at 1,000 and 10,000 files: indexing, searching, and taking in one change.

python bench/knowledge.py

The files are synthetic: about 3 KB of Markdown each, a fifth of them Chinese, with words drawn by Zipf's law.
"""

import asyncio
import random
import statistics
import string
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from toolbus.knowledge.server import create
from toolbus.knowledge.settings import KnowledgeSettings

WORDS = 30_000
SEARCHES = 200

chance = random.Random(0)
ENGLISH = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 9))) + " " for _ in range(WORDS)]
CHINESE = ["".join(chr(0x4E00 + chance.randrange(3000)) for _ in range(2)) for _ in range(WORDS)]
ZIPF = list(accumulate(1 / rank for rank in range(1, WORDS + 1)))


def words(number, count):
    return "".join(chance.choices(ENGLISH if number % 5 else CHINESE, cum_weights=ZIPF, k=count))


async def timed_search(client, query):
    began = time.perf_counter()
    while "Still indexing" in (found := (await client.call("search", query=query)).data)["note"]:
        pass
    assert found["passages"], query
    return time.perf_counter() - began


async def measure(root, files):
    for number in range(files):
        (folder := root / f"notes/{number // 100}").mkdir(parents=True, exist_ok=True)
        sections = (f"## {words(number, 3)}\n\n{words(number, 150)}\n\n" for _ in range(3))
        (folder / f"{number}.md").write_text("".join(sections), "utf-8")
    settings = KnowledgeSettings((str(root / "notes"),))
    async with create(settings, root / "state").client() as client:
        indexing = await timed_search(client, ENGLISH[0])
        times = sorted([await timed_search(client, words(number, 4)) for number in range(SEARCHES)])
        (root / "notes/new.md").write_text("A newcomer.")
        await asyncio.sleep(settings.refresh)
        change = await timed_search(client, "newcomer")
    print(
        f"{files:6,} files: indexed in {indexing:.1f} s ({1000 * indexing / files:.2f} ms a file); "
        f"search {1000 * statistics.median(times):.1f} ms, p95 {1000 * times[SEARCHES * 95 // 100]:.1f} ms; "
        f"after one change {1000 * change:.0f} ms"
    )


if __name__ == "__main__":
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(measure(Path(scratch), count))
