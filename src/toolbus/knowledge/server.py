"""The knowledge server's tools and resources. They answer from the index, so no request ever names a file to open."""

import asyncio
import heapq
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from toolbus._version import TOOLBUS_VERSION
from toolbus.knowledge.event_types import Occurrence, Period
from toolbus.knowledge.formats.detect import READERS, ending_of
from toolbus.knowledge.index import Found
from toolbus.knowledge.indexer import Indexer
from toolbus.knowledge.search import search
from toolbus.knowledge.settings import KnowledgeSettings
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.errors import ToolError, did_you_mean
from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import RESOURCE, RESOURCES_READ, TOOLS_CALL
from toolbus.server.kit import Server

MAX_QUERY = 2000
MAX_PASSAGES = 50
MAX_WHOLE = 2000  # Passages in a file that is read as one resource.
MAX_LISTED = 1000
MAX_REMARKS = 3  # Files or events that a note names.
IDLE_REFRESH = 60
# How many seconds each request waits for indexing, before it is answered from the incomplete index.
_INDEXING_WAIT = {TOOLS_CALL: 15, RESOURCES_READ: 15, RESOURCE.method: 2}
# Written by hand, because `from` cannot be the name of a Python parameter.
_EVENTS_INPUT = {
    "type": "object",
    "properties": {
        "from": {"type": "string", "description": "The first day, as 2027-01-05, or a time, as 2027-01-05T09:00."},
        "to": {"type": "string", "description": "The last day, which is included, or a time."},
        "timezone": {"type": "string", "description": "Such as Asia/Shanghai. The default is the user's."},
        "within": {"type": "string", "description": "Only this folder or file."},
    },
    "required": ["from", "to"],
    "additionalProperties": False,
}


@dataclass
class Passage:
    source: str
    passage: int
    title: str
    line: int | None
    location: str
    uri: str
    text: str


@dataclass
class Passages:
    passages: list[Passage]
    note: str


@dataclass
class Sources:
    files: list[str]
    total: int
    left_out: dict[str, str]
    incomplete: dict[str, str]
    note: str


@dataclass
class Events:
    events: list[Occurrence]
    note: str


def create(settings: KnowledgeSettings, state: Path) -> Server:
    """`state` is a private folder for the index. Raises `UsageError` if a path is not a folder."""
    return _Knowledge(settings, state).server


class _Knowledge:
    def __init__(self, settings: KnowledgeSettings, state: Path) -> None:
        self._indexer = Indexer(settings, state, self._announce)
        indexer = self._indexer
        self._listed: set[str] = set()
        about = f"The user's own notes, documents, calendars and mail, in: {', '.join(indexer.folders.roots)}."
        self.server = server = Server(
            "knowledge", about, version=TOOLBUS_VERSION, lifespan=indexer.opened, middleware=[self._wait_for_index]
        )
        server.while_running(self._keep_indexing)
        for tool in (self.search, self.read, self.list_sources):
            server.add_tool(tool, read_only=True, idempotent=True, open_world=False)
        server.add_tool(self.events, input_schema=_EVENTS_INPUT, read_only=True, idempotent=True, open_world=False)
        for name in indexer.folders.roots:
            self._add_folder_template(name)

    def search(self, query: str, limit: int = 5, within: str = "") -> Passages:
        """Search the user's notes, documents, calendar and mail, in English or Chinese. 搜索本地知识库。

        Args:
            query: Words or a date that the passage would contain.
            limit: How many passages to return, best first.
            within: Only this folder or file, written as in a result's `source`.
        """
        if not 0 < len(query.strip()) <= MAX_QUERY:
            raise ToolError(f"A query has 1 to {MAX_QUERY} characters.")
        indexer = self._indexer
        place = self._checked_place(within)
        found = search(indexer, query, _bounded(limit), place)
        named = indexer.index.left_out_named(query, MAX_REMARKS, place)
        remarks = [f"{source} matches by its name, but is left out. {problem}" for source, problem in named]
        if indexer.meanings and (count := indexer.meanings.waiting()):
            remarks.append(f"{count:,} passages can so far be found only by their words.")
        return self._answer(found, *remarks)

    def events(self, **arguments: str) -> Events:
        """List the calendar events in a period, with each occurrence of a repeating one. 查看日程安排。"""
        period = Period.parse(arguments["from"], arguments["to"], arguments.get("timezone", ""))
        place = self._checked_place(arguments.get("within", ""))
        events, remarks = self._indexer.events(period, place)
        if len(remarks) > MAX_REMARKS:
            remarks[MAX_REMARKS:] = [f"{len(remarks) - MAX_REMARKS:,} more events are left out."]
        return Events(events, self._note(*remarks, self._problem_count()))

    def read(self, source: str, passage: int = 1, limit: int = 10) -> Passages:
        """Read a note, document, calendar or mail from the knowledge base, from one of its passages on.

        Args:
            source: The file, as search gave it.
            passage: The number of the first passage to return.
            limit: How many passages to return.
        """
        if not self._has(source):
            raise ToolError(
                f"There is no {source[:200]!r}.{did_you_mean(source, self._indexer.files)} {self._note()}".strip()
            )
        found = self._indexer.index.passages(source, passage, _bounded(limit) + 1)
        if not found:
            return self._answer([], f"It has no passage {passage}.")
        more = f"It continues at passage {found[-1][1]}." if found[limit:] else ""
        missing = self._indexer.incomplete.get(source)
        return self._answer(found[:limit], more, f"Some of it may be missing or wrong. {missing}" if missing else "")

    def list_sources(self, within: str = "") -> Sources:
        """List the files of the knowledge base, and those that could not be indexed, with the reason.

        Args:
            within: Only this folder, written as in a result's `source`.
        """
        indexer = self._indexer
        place = self._checked_place(within)
        files = [source for source in indexer.files if _is_in(source, place) and source not in indexer.left_out]
        left_out = [each for each in indexer.left_out.items() if _is_in(each[0], place)]
        incomplete = [each for each in indexer.incomplete.items() if _is_in(each[0], place)]
        is_cut = max(len(files), len(left_out)) > MAX_LISTED
        more = f"Only the first {MAX_LISTED} are listed; narrow it with `within`." if is_cut else ""
        # Documents come before photos and other kinds that are never read.
        first_left_out = heapq.nsmallest(MAX_LISTED, left_out, lambda each: (ending_of(each[0]) not in READERS, each))
        return Sources(
            heapq.nsmallest(MAX_LISTED, files),
            len(files),
            dict(first_left_out),
            dict(heapq.nsmallest(MAX_LISTED, incomplete)),
            self._note(more),
        )

    def _checked_place(self, within: str) -> str:
        """Check `within`, so that a misspelled folder is an error rather than an empty result."""
        indexer = self._indexer
        place = within.strip("/")
        indexer.check()
        sources = chain(indexer.folders.roots, indexer.files)
        if not indexer.scanned or any(_is_in(source, place) for source in sources):
            return place
        folders = {*indexer.folders.roots, *(source.rpartition("/")[0] for source in indexer.files)}
        advice = did_you_mean(place, folders) or f" A source starts with {' or '.join(indexer.folders.roots)}."
        raise ToolError(f"Nothing is indexed in {place[:200]!r}.{advice}")

    def _answer(self, found: list[Found], *remarks: str) -> Passages:
        self._indexer.check()
        passages = [
            Passage(source, number, each.title, each.line, each.location, f"{_uri(source)}?passage={number}", each.text)
            for source, number, each in found
        ]
        return Passages(passages, self._note(*remarks, self._problem_count()))

    def _problem_count(self) -> str:
        counts = {"left out": len(self._indexer.left_out), "incomplete": len(self._indexer.incomplete)}
        summary = " and ".join(f"{count:,} {label}" for label, count in counts.items() if count)
        return f"{summary}; list_sources says why." if summary else ""

    def _note(self, *remarks: str) -> str:
        waiting = self._indexer.waiting
        progress = f"Still indexing, with {waiting:,} files to go: this may be incomplete." if waiting else ""
        if not self._indexer.scanned:
            progress = "Still listing the folders: this may be incomplete."
        return " ".join(filter(None, (progress, *remarks)))

    def _has(self, source: str) -> bool:
        self._indexer.check()
        left_out = self._indexer.left_out
        if problem := left_out.get(source):
            raise ToolError(f"{source} exists, but is left out. {problem}")
        if source not in self._indexer.files:
            for folder, problem in left_out.items():
                if folder.endswith("/") and f"{source}/".startswith(folder):
                    raise ToolError(f"The folder {folder} is left out. {problem}")
        return source in self._indexer.files

    def _text(self, source: str, passage: int | None = None) -> str | None:
        if not self._has(source):
            return None
        found = self._indexer.index.passages(source, passage or 1, MAX_WHOLE + 1 if passage is None else 1)
        if not found and self._indexer.waiting:
            raise ToolError(self._note("Try again shortly."))
        if len(found) > MAX_WHOLE:
            raise ToolError(
                f"{source} is too long to read at once. Add ?passage=1 to its URI, then ?passage=2, and so on."
            )
        if passage is not None and not (found and found[0][1] == passage):
            return None
        return "".join(section.text for _, _, section in found)

    def _add_folder_template(self, name: str) -> None:
        def text(path: str, passage: int | None = None) -> str | None:
            return self._text(f"{name}/{path}", passage)

        about = f"The text of a file in {name}, or of one passage of it."
        self.server.add_resource(_uri(name) + "/{+path}{?passage}", text, name=name, description=about, any_path=True)

    def _add_file_resource(self, source: str) -> None:
        self.server.add_resource(_uri(source), lambda: self._text(source), name=source)

    def _announce(self, changed: list[str]) -> None:
        listed = set(heapq.nsmallest(MAX_LISTED, self._indexer.files.keys() - self._indexer.left_out.keys()))
        for source in self._listed - listed:
            self.server.remove(_uri(source))
        for source in sorted(listed - self._listed):
            self._add_file_resource(source)
        self._listed = listed
        for source in changed:
            self.server.updated(_uri(source))

    async def _wait_for_index(self, request: Request, ctx: RequestContext, call_next: Handler) -> JsonObject:
        if timeout := _INDEXING_WAIT.get(request.method):
            await self._indexer.catch_up(timeout)
        return await call_next(request, ctx)

    async def _keep_indexing(self) -> None:
        """Keep indexing, so that subscribers are notified of changes even when nobody searches."""
        while True:
            await self._indexer.catch_up(None)
            await asyncio.sleep(IDLE_REFRESH)


def _is_in(source: str, place: str) -> bool:
    return not place or source == place or source.startswith(f"{place}/")


def _uri(source: str) -> str:
    return f"knowledge://{quote(source)}"


def _bounded(limit: int) -> int:
    if not 1 <= limit <= MAX_PASSAGES:
        raise ToolError(f"limit is from 1 to {MAX_PASSAGES}.")
    return limit
