"""The knowledge server over real folders: finding, following changes, and staying inside."""

import asyncio
import math
import os
import random
import re
import sqlite3
import sys
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters

from toolbus.knowledge import server as knowledge
from toolbus.knowledge.folders import Folders
from toolbus.knowledge.formats import Section, Unreadable
from toolbus.knowledge.index import Index
from toolbus.knowledge.settings import KnowledgeSettings
from toolbus.protocol.errors import McpError, UsageError

TRIP = "# Trips\n\n## Lisbon\n\nWe booked the tram tour.\n\n## 杭州\n\n周五去西湖看荷花，给猫喂食。\n"


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    write(folder / "trips.md", TRIP)
    write(folder / "work/预算 #1.txt", "The budget for servers is 4000.\n桌子和椅子另算。\n")
    return folder


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def opened(*folders, **settings):
    settings = KnowledgeSettings(tuple(map(str, folders)), **{"refresh": 0} | settings)
    return knowledge.create(settings, folders[0].parent / "state").client()


async def sources(client, query, **more):
    result = await client.call("search", query=query, **more)
    assert not result.is_error, result.text
    return [passage["source"] for passage in result.data["passages"]]


async def test_a_passage_comes_with_its_source_and_is_a_resource(notes):
    async with opened(notes) as client:
        (found,) = (await client.call("search", query="Which tours did we book?")).data["passages"]
        assert found == {
            "source": "notes/trips.md",
            "passage": 1,
            "title": "Trips > Lisbon",
            "line": 1,
            "location": "",
            "uri": "knowledge://notes/trips.md?passage=1",
            "text": "# Trips\n\n## Lisbon\n\nWe booked the tram tour.\n\n",
        }
        assert (await client.read(found["uri"])).text == found["text"]
        assert (await client.read("knowledge://notes/trips.md")).text == TRIP
        (found,) = (await client.call("search", query="预算")).data["passages"]
        assert "4000" in (await client.read(found["uri"])).text
        listed = await client.resources()
        assert [each["name"] for each in listed.values()] == ["notes/trips.md", "notes/work/预算 #1.txt"]
        assert all([(await client.read(uri)).text for uri in listed])
        for number in (0, 3, -1, 10**30):
            with pytest.raises(McpError, match="Unknown resource"):
                await client.read(f"knowledge://notes/trips.md?passage={number}")


@pytest.mark.parametrize(
    ("query", "found"), [("什么时候去西湖？", 1), ("猫", 1), ("喂猫", 1), ("量子", 0), ("we", 1), ("?!", 0)]
)
async def test_what_a_query_finds(notes, query, found):
    async with opened(notes) as client:
        assert await sources(client, query) == ["notes/trips.md"] * found


def test_no_query_is_taken_for_syntax(tmp_path):
    index = Index(tmp_path, "")
    with index.transaction():
        index.put("notes/a.txt", "", [Section("", "not near the body 猫")])
    assert index.search('body:"NOT NEAR(*', 5, "")

    @given(st.lists(st.sampled_from(['"', "*", "NEAR(", " AND ", " NOT ", "body:", "^", "\0", "猫"]) | st.text()))
    def check(pieces):
        query = "".join(pieces)
        assert index.search(query, 5, "") == index.search(re.sub(r'["*(:^\0]', " ", query), 5, "")

    check()
    index.close()


def test_passing_over_common_words_changes_no_result(tmp_path, monkeypatch):
    chance, index = random.Random(0), Index(tmp_path, "")

    def words(count):
        return " ".join(chance.choices([f"w{n}" for n in range(200)], [1 / n for n in range(1, 201)], k=count))

    with index.transaction():
        for number in range(300):
            index.put(f"notes/{number % 3}/{number}.txt", "", [Section(words(1), words(chance.randint(1, 40)))])
    asked = [
        (words(chance.randint(1, 6)), chance.choice([1, 5, 50]), chance.choice(["", "notes/1"])) for _ in range(300)
    ]
    found = []
    for few in (math.inf, 10):
        monkeypatch.setattr("toolbus.knowledge.index.FEW", few)
        found.append([index.search(*each) for each in asked])
    assert found[0] == found[1] and sum(map(bool, found[0])) > 250
    index.close()


def test_sqlite_without_fts5_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("toolbus.knowledge.index._SCHEMA", "CREATE VIRTUAL TABLE terms USING absent (body)")
    with pytest.raises(UsageError, match=r"no such module.*SQLite with FTS5"):
        Index(tmp_path, "")


async def test_reading_on_and_narrowing(notes):
    write(notes / "workshop/tram.txt", "budget")
    async with opened(notes) as client:
        assert await sources(client, "budget tram", within="notes/work/") == ["notes/work/预算 #1.txt"]
        assert await sources(client, "budget tram", within="notes/trips.md") == ["notes/trips.md"]
        assert (await client.call("list_sources", within="notes/work")).data["total"] == 1
        assert (await client.call("read", source="notes/trips.md", limit=1)).data[
            "note"
        ] == "It continues at passage 2."
        rest = (await client.call("read", source="notes/trips.md", passage=2)).data
        assert [(each["title"], each["line"]) for each in rest["passages"]] == [("Trips > 杭州", 7)]
        assert "Did you mean 'notes/trips.md'" in (await client.call("read", source="trips.md")).text
        assert "limit is from 1 to 50" in (await client.call("search", query="tram", limit=-1)).text
        assert "1 to 2000 characters" in (await client.call("search", query=" ")).text


async def test_it_follows_changes_and_tells_subscribers(notes):
    async with opened(notes) as client:
        assert await sources(client, "tram")
        notices = await client.listen("knowledge://notes/trips.md")
        times = (notes / "trips.md").stat()
        write(notes / "trips.md", TRIP.replace("tram", "boat"))
        os.utime(notes / "trips.md", ns=(times.st_atime_ns, times.st_mtime_ns))
        assert (await sources(client, "tram"), await sources(client, "boat")) == ([], ["notes/trips.md"])
        while (await notices.get())[0] != "notifications/resources/updated":
            pass
        (notes / "trips.md").rename(notes / "old.md")
        assert await sources(client, "boat") == ["notes/old.md"]
        (notes / "old.md").unlink()
        assert await sources(client, "boat") == []
        assert len(await client.resources()) == 1


async def test_only_changed_files_are_read_again_even_after_a_restart(notes, monkeypatch):
    read = []
    system_open = os.open

    def open_and_record(path, *more, **named):
        if str(path).startswith(f"{notes}{os.sep}"):
            read.append(str(path))
        return system_open(path, *more, **named)

    monkeypatch.setattr(os, "open", open_and_record)
    async with opened(notes) as client:
        while await sources(client, "tram") and read:  # A file that was written just now is read until it settles.
            read.clear()
    write(notes / "new.txt", "ferry")
    async with opened(notes) as client:
        assert set(await sources(client, "tram ferry")) == {"notes/new.txt", "notes/trips.md"}
    assert set(read) == {str(notes / "new.txt")}


async def test_nothing_hidden_excluded_or_outside_is_read(notes, tmp_path):
    for name in ("outside/a.txt", "notes/.a.txt", "notes/.git/a.txt", "notes/drafts/a.txt", "notes/a.key"):
        write(tmp_path / name, "swordfish")
    (notes / "file.txt").symlink_to(tmp_path / "outside/a.txt")
    (notes / "folder").symlink_to(tmp_path / "outside")
    (notes / "unhidden.txt").symlink_to(notes / ".a.txt")
    (notes / "loop").symlink_to(notes)
    os.mkfifo(notes / "pipe.txt")
    async with opened(notes, exclude=("drafts/",)) as client:
        assert await sources(client, "swordfish") == []
        assert (await client.call("list_sources")).data["total"] == 2
        for path in ("../outside/a.txt", "%2e%2e/outside/a.txt", "file.txt", "folder/a.txt", ".a.txt"):
            assert (await client.call("read", source=f"notes/{path}")).is_error
            with pytest.raises(McpError, match=r"Unknown resource|is left out"):
                await client.read(f"knowledge://notes/{path}")
        left_out = (await client.call("list_sources")).data["left_out"]
        assert "The folder notes/drafts/ is left out" in (await client.call("read", source="notes/drafts/a.txt")).text
    reasons = {
        "hidden": [".a.txt", ".git/"],
        "`exclude`": ["drafts/"],
        "end in .key": ["a.key"],
        "is a link": ["file.txt", "folder", "unhidden.txt", "loop"],
        "not a plain file": ["pipe.txt"],
    }
    for reason, names in reasons.items():
        assert all(reason in left_out.pop(f"notes/{name}") for name in names)
    assert not left_out


def test_a_link_that_appears_after_the_scan_is_not_followed(notes, tmp_path):
    folders = Folders(KnowledgeSettings((str(notes),)))
    files = folders.scan()
    for name in ("trips.md", "work"):
        (notes / name).symlink_to((notes / name).rename(tmp_path / name))
    assert len(files) == 2
    for file in files.values():
        with pytest.raises((Unreadable, OSError)):
            folders.read(file)


async def test_files_that_are_left_out_are_named_with_the_reason(notes):
    (notes / "old.txt").write_bytes(bytes(range(256)))
    (notes / os.fsdecode(b"caf\xe9.txt")).write_text("croissant")
    write(notes / "big.txt", "x" * 2000)
    async with opened(notes, max_file_size=1000) as client:
        assert (await client.call("list_sources")).data["left_out"] == {
            "notes/big.txt": "It has 2,000 bytes. Raise `max_file_size` to index it.",
            "notes/old.txt": "It holds binary data, not text.",
        }
        found = (await client.call("search", query="croissant")).data
        assert "list_sources" in found["note"]
        assert (await client.read(found["passages"][0]["uri"])).text == "croissant"
        assert "exists, but is left out" in (await client.call("read", source="notes/old.txt")).text
    async with opened(notes, max_files=2) as client:
        assert "raise `max_files`" in (await client.call("search", query="tram")).text


async def test_folders_of_one_name_and_within_each_other(notes, tmp_path):
    write(tmp_path / "other/notes/a.txt", "budget")
    async with opened(notes, tmp_path / "other/notes", notes / "work", notes) as client:
        assert sorted(await sources(client, "budget")) == ["notes-2/a.txt", "work/预算 #1.txt"]


async def test_a_dropped_folder_leaves_no_text_and_a_damaged_index_is_rebuilt(notes, tmp_path):
    write(tmp_path / "diary/a.txt", "swordfish")
    async with opened(notes, tmp_path / "diary") as client:
        assert await sources(client, "swordfish")
    async with opened(notes) as client:
        assert not await sources(client, "swordfish")
    (index,) = (tmp_path / "state").iterdir()
    assert b"swordfish" not in index.read_bytes() and index.stat().st_mode & 0o077 == 0
    index.write_bytes(b"not a database" * 100)
    async with opened(notes) as client:
        assert await sources(client, "tram")


async def test_two_servers_share_an_index(notes):
    for number in range(100):
        write(notes / f"{number}.txt", f"word{number}x")
    async with opened(notes) as one, opened(notes) as other:
        assert await asyncio.gather(sources(one, "tram"), sources(other, "tram")) == [["notes/trips.md"]] * 2


def test_a_new_index_opens_while_another_process_is_making_it(tmp_path):
    Index(tmp_path, "").close()
    (path,) = tmp_path.iterdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.executescript("PRAGMA journal_mode = DELETE; BEGIN IMMEDIATE")
        with closing(Index(tmp_path, "")) as index:
            assert index.stamps() == {}


async def test_a_mailbox_from_apple_mail(notes):
    write(notes / "Inbox.mbox/mbox", "From a@example.com Fri Mar  5 09:30:00 2027\nSubject: Ferry\n\nAt noon.\n")
    async with opened(notes) as client:
        assert await sources(client, "ferry") == ["notes/Inbox.mbox/mbox"]


async def test_each_limit_from_both_sides(notes, monkeypatch):
    monkeypatch.setattr(knowledge, "MAX_WHOLE", 2)
    monkeypatch.setattr(knowledge, "MAX_LISTED", 2)
    async with opened(notes) as client:
        assert await sources(client, "tram".rjust(2000), limit=50)
        assert (await client.call("search", query="x" * 2001)).is_error
        assert (await client.call("search", query="tram", limit=51)).is_error
        for before, found in ((63, ["notes/trips.md"]), (64, [])):
            assert await sources(client, " ".join(map(str, range(100, 100 + before))) + " tram") == found
        assert (await client.read("knowledge://notes/trips.md")).text == TRIP
        assert (await client.call("list_sources")).data["note"] == ""
        write(notes / "zoo.md", f"{TRIP}## More\n\nzebra")
        assert await sources(client, "zebra") == ["notes/zoo.md"] and len(await client.resources()) == 2
        assert "Only the first 2" in (await client.call("list_sources")).data["note"]
        with pytest.raises(McpError, match="too long to read at once"):
            await client.read("knowledge://notes/zoo.md")


async def test_a_place_that_is_not_there_is_no_empty_result(notes):
    async with opened(notes) as client:
        for tool, more in (("search", {"query": "budget"}), ("list_sources", {})):
            result = await client.call(tool, more, within="notes/wrok")
            assert result.is_error and "Did you mean 'notes/work'" in result.text
        assert (await client.call("list_sources", within="notes/trips.md")).data["files"] == ["notes/trips.md"]
        assert "no passage 9" in (await client.call("read", source="notes/trips.md", passage=9)).data["note"]


async def test_a_slow_first_listing_is_reported(notes, monkeypatch):
    monkeypatch.setitem(knowledge._INDEXING_WAIT, "tools/call", 0.01)
    go_on = threading.Event()
    scandir = os.scandir

    def slow_disk(path):
        if path == str(notes):
            go_on.wait()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", slow_disk)
    async with opened(notes) as client:
        result = await client.call("search", query="budget", within="notes/work")
        go_on.set()
    assert "may be incomplete" in result.data["note"]


async def test_a_long_first_indexing_is_reported_and_can_be_stopped(notes, monkeypatch):
    monkeypatch.setitem(knowledge._INDEXING_WAIT, "tools/call", 0.01)
    write(notes / "long.txt", "很长的文字。" * 2_000_000)
    async with opened(notes) as client:
        while "Still indexing" not in (await client.call("search", query="tram")).data["note"]:
            pass


def test_a_wrong_path_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="missing: it is not a folder"):
        opened(tmp_path / "missing")
    with pytest.raises(UsageError, match="needs a folder"):
        knowledge.create(KnowledgeSettings(()), tmp_path)


async def test_the_official_client_searches_with_no_compiled_package_and_no_network(notes, tmp_path):
    script = f"""
import pathlib, sys
sys.modules.update(dict.fromkeys(["Stemmer", "msgspec", "numpy", "jsonschema_rs", "pydantic", "uvloop"]))
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and __import__("os")._exit(1))
from toolbus.knowledge.server import KnowledgeSettings, create
create(KnowledgeSettings(({str(notes)!r},)), pathlib.Path({str(tmp_path / "state")!r})).run()
"""
    command = StdioServerParameters(command=sys.executable, args=["-c", script], env={"TOOLBUS_SEMANTIC": "off"})
    async with Client(command) as client:
        (found,) = (await client.call_tool("search", {"query": "booking tours"})).structured_content["passages"]
        assert (await client.read_resource(found["uri"])).contents[0].text == found["text"]
