"""Adds and removes servers by splicing text, so that every other byte of the file stays as its owner wrote it.

The result is read back before it is saved, and a file that would come to mean anything else is left alone.
"""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolbus.app.config.clients import ROOTS, Entry, project_folder
from toolbus.app.config.loading import parse
from toolbus.app.config.variables import REFERENCE, SECRET
from toolbus.protocol.errors import UsageError, did_you_mean
from toolbus.text.documents import build, loads, read_text, strict_json, syntax_of


def add_server(path: Path, name: str, entry: Entry) -> None:
    """Add an entry in our keys, making the file if there is none."""
    parse({"servers": {name: entry}}, project_folder(path))
    draft = Draft(path)
    draft.add(name, entry)
    draft.save()


def remove_server(path: Path, name: str) -> None:
    draft = Draft(path)
    draft.remove(name)
    draft.save()


class Draft:
    """A file's text while it is being edited."""

    def __init__(self, path: Path, blank: str = "") -> None:
        self.path, self.private = path, False
        text = read_text(path) if path.exists() else blank
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.text, self.syntax = re.sub("\r\n?", "\n", text), syntax_of(path, text)
        if self.syntax == "toml":
            raise UsageError(f"toolbus does not edit TOML. Edit {path} yourself, or move to YAML with `toolbus init`.")
        self.data = self._read(self.text)
        section = self.data.get("mcp")
        if isinstance(section, dict) and "servers" in section:
            self.root = ["mcp", "servers"]
        else:
            usual = "servers" if self.syntax == "yaml" or path.parent.name == ".vscode" else "mcpServers"
            self.root = [next((root for root in ROOTS if root in self.data), usual)]
        holder = self.data["mcp"] if self.root[1:] else self.data
        self.servers = holder[self.root[-1]] = build(Entry, holder.get(self.root[-1]), str(path), self.root[-1])

    def add(self, name: str, entry: Entry) -> None:
        if name in self.servers:
            raise UsageError(f"{self.path} already has a server {name!r}. Remove it first, or choose another name.")
        if self.syntax == "json" and "url" in entry:
            entry = {"type": entry.get("transport", "http").replace("auto", "http")} | entry  # Clients need it.
        self.servers[name] = entry = json.loads(json.dumps(entry))
        self.private |= _may_hold_secret(entry)
        self.text = (_yaml_with if self.syntax == "yaml" else _json_with)(self.text, self.root, {name: entry})

    def remove(self, name: str) -> None:
        if name not in self.servers:
            raise UsageError(f"{self.path} has no server {name!r}.{did_you_mean(name, self.servers)}")
        del self.servers[name]
        self.text = (_yaml_without if self.syntax == "yaml" else _json_without)(self.text, [*self.root, name])

    def save(self) -> None:
        after = None
        with suppress(UsageError):
            after = self._read(self.text)
            if not self.servers and not after.get(self.root[0]):
                after[self.root[0]] = {}
        if after != self.data:
            raise UsageError(f"Cannot change {self.path} without disturbing the rest of it. Edit it yourself.")
        try:
            self._write()
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}. It is unchanged.") from None

    def _read(self, text: str) -> Entry:
        return build(Entry, loads(text, self.syntax, str(self.path)), str(self.path))

    def _write(self) -> None:
        path = self.path.resolve()
        scratch, exists = path.with_name(f".{path.name}.{os.urandom(4).hex()}"), path.exists()
        mode = (path.stat().st_mode if exists else 0o666) & (0o700 if self.private else 0o777)
        encoding = json.detect_encoding(path.read_bytes()) if exists else "utf-8"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(self.text.replace("\n", self.newline).encode(encoding))
                file.flush()
                os.fsync(file.fileno())
            if exists:
                scratch.chmod(mode)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def _may_hold_secret(entry: Entry) -> bool:
    def literal(value: Any) -> str:
        return REFERENCE.sub(lambda found: found["default"] or "", str(value))

    values = [each for key in ("env", "headers") for each in (entry.get(key) or {}).values()]
    others = " ".join(literal(value) for key, value in entry.items() if key not in ("env", "headers"))
    return any(literal(each).removeprefix("Bearer ") for each in values) or bool(
        SECRET.search(others) or re.search(r"://\S*[@?]|[\w-]{24}", others)
    )


def _yaml_with(text: str, keys: list[str], new: Entry) -> str:
    text += "\n" if text and not text.endswith("\n") else ""
    if not (found := _yaml_find(text, keys)):
        return f"{text}{keys[-1]}:\n{_indent(_dump(new), '  ')}"
    key, value = found
    start, end = value.start_mark.index, value.end_mark.index
    if value.id == "mapping" and value.value and value.flow_style:
        return f"{text[: start + 1]}{json.dumps(new, ensure_ascii=False)[1:-1]}, {text[start + 1 :]}"
    filled = value.id == "mapping" and value.value
    if not filled and start < end:  # An empty value that is written out, such as {}.
        text = text[:start].rstrip(" ") + text[end:]
    column = value.value[0][0].start_mark.column if filled else key.start_mark.column + 2
    end = _yaml_end(text, key)
    return text[:end] + _indent(_dump(new), " " * column) + text[end:]


def _yaml_without(text: str, keys: list[str]) -> str:
    if not (found := _yaml_find(text, keys)):
        return text
    key, value = found
    start = key.start_mark.index
    if _yaml_find(text, keys[:-1])[1].flow_style:
        return text[:start] + re.sub(r"^\s*, *", "", text[value.end_mark.index :])
    return text[: start - key.start_mark.column] + text[_yaml_end(text, key) :]


def _yaml_find(text: str, keys: list[str]) -> Any:
    """The nodes of a key and its value, or None."""
    from ruamel.yaml import YAML

    found: Any = None, YAML(typ="safe", pure=True).compose(text)
    for name in keys:
        pairs = found[1].value if found and found[1] and found[1].id == "mapping" else []
        found = next((pair for pair in pairs if pair[0].value == name), None)
    return found


def _yaml_end(text: str, key: Any) -> int:
    """Where the last line that is indented under a key ends."""
    under = rf"(?: *(?:#.*)?\n)*?(?: {{{key.start_mark.column + 1},}}\S| *[}}\]]).*\n?"
    found = re.compile(rf".*\n?(?:{under})*").match(text, key.start_mark.index)
    return found.end() if found else len(text)


def _dump(data: Entry) -> str:
    from ruamel.yaml import YAML

    yaml, out = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width, yaml.representer.sort_base_mapping_type_on_output = 2**20, False
    yaml.dump(data, out)
    return out.getvalue()


def _indent(text: str, margin: str) -> str:
    return re.sub(r"(?m)^(?=.)", margin, text)


def _json_with(text: str, keys: list[str], new: Entry) -> str:
    text = text if strict_json(text).strip() else f"{text}\n{{}}\n".lstrip()
    bare = strict_json(text)
    start, depth = bare.index("{"), 1
    for key in keys:
        inside = next((value for name, _, value, _ in _members(bare, start) if name == key), None)
        if inside is None or bare[inside] != "{":
            new = {key: new}
            break
        start, depth = inside, depth + 1
    step = found[1] if (found := re.search(r'\n([ \t]+)"', bare)) else "  "
    added = "\n" + _indent(json.dumps(new, indent=step, ensure_ascii=False)[2:-2], step * (depth - 1))
    if not (members := list(_members(bare, start))):
        return f"{text[: start + 1]}{added}\n{step * (depth - 1)}{text[start + 1 :]}"
    last = members[-1][3]
    close = bare.index("}", last)
    if "\n" not in text[start:close]:
        added = json.dumps(new, ensure_ascii=False)[1:-1]
    tail = len(text[:close].rstrip())  # After any comment on the last entry.
    comma = "" if "," in strict_json(text[last:close] + "0") else ","
    return text[:last] + comma + text[last:tail] + added + text[tail:]


def _json_without(text: str, keys: list[str]) -> str:
    bare = strict_json(text)
    inside = bare.index("{")
    for key in keys:
        members = list(_members(bare, inside))
        index = [name for name, *_ in members].index(key)
        _, start, inside, end = members[index]
    after = text[end:]
    if (comma := re.match(r"\s*,", strict_json(after[: bare.index("}", end) - end] + "0"))) is not None:
        after = after[: comma.end() - 1] + after[comma.end() :]
    elif index:  # It was the last, so the one before loses its comma.
        at = bare.index(",", members[index - 1][3])
        text, start = text[:at] + text[at + 1 :], start - 1
    before = text[:start]
    return (re.sub(r"\n[ \t]*\Z", "", before) if after.startswith("\n") else before) + after


def _members(bare: str, start: int) -> Iterator[tuple[str, int, int, int]]:
    """Each member of the object at `start`: its name, where it starts, where its value starts, and where it ends."""
    key, end = re.compile(r'[\s,]*("(?:[^"\\]|\\.)*")\s*:\s*'), start + 1
    while found := key.match(bare, end):
        end = json.JSONDecoder().raw_decode(bare, found.end())[1]
        yield json.loads(found[1]), found.start(1), found.end(), end
