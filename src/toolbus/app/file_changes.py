"""A change to one server or role in the served file. It is shown first, and then saved exactly as it was shown."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolbus import config
from toolbus.app.server_draft import ServerDraft
from toolbus.config.client_entries import SWITCHES
from toolbus.config.clients import project_folder
from toolbus.config.hidden_secrets import HiddenSecrets, secrets_in
from toolbus.config.settings import Config
from toolbus.config.trust import action_of
from toolbus.config.value_edits import with_changed_value
from toolbus.protocol.errors import UsageError, not_found
from toolbus.protocol.json import JsonObject
from toolbus.text.locking import exclusively
from toolbus.text.parsing import RawScalar, loads
from toolbus.text.saving import save
from toolbus.upstreams.settings import ServerSettings

_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True)
class Change:
    """`entry` has all the keys, for `add` and `edit`. An `edit` also needs the `revision` of the entry it began from.

    `terms` are those that `market_entry` gives.
    """

    kind: Literal["server", "role"]
    action: Literal["add", "edit", "disable", "enable", "remove"]
    name: str
    entry: JsonObject | None = None
    revision: str | None = None
    terms: JsonObject | None = None

    def __post_init__(self) -> None:
        if (self.entry is not None) != (self.action in ("add", "edit")):
            raise ValueError("`add` and `edit` need an `entry`, and no other action takes one")
        if self.kind == "role" and self.action in ("disable", "enable"):
            raise ValueError("a role cannot be disabled or enabled. Edit it or remove it")
        if self.terms and (self.kind, self.action) != ("server", "add"):
            raise ValueError("only a new server takes `terms`")
        if self.action == "add" and not _NAME.fullmatch(self.name):
            raise ValueError("a name has up to 100 letters, digits, `_`, `.` and `-`")


class _File(ServerDraft):
    def _read(self, text: str) -> JsonObject:
        super()._read(text)  # It refuses a file that is not a mapping.
        return dict(_as_spelled(loads(text, self.syntax, str(self.path))) or {})

    def _find_root(self) -> list[str]:
        return self.section or super()._find_root()

    def __init__(self, path: Path, kind: str) -> None:
        self.section = ["roles"] if kind == "role" else []
        super().__init__(path)
        if self.section and self.client.own_format:
            raise UsageError(f"{path} is {self.client.title}'s file, which has no roles. Run `toolbus init` first.")

    def replace(self, name: str, entry: JsonObject) -> None:
        self.text = with_changed_value(self.text, self.syntax, [*self.root, name], self.servers[name], entry)
        self.servers[name] = entry

    def parsed(self) -> Config:
        return config.parse(self.data, project_folder(self.path), self.path)


def _as_spelled(data: Any) -> Any:
    """A value such as `1.10` or `007` becomes text, so that writing it again does not change it."""
    if isinstance(data, dict):
        return {key: _as_spelled(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_as_spelled(each) for each in data]
    if not isinstance(data, RawScalar):
        return data
    return data.value if data.value is None or str(data.value).lower() == data else str(data)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _is_disabled(entry: JsonObject) -> bool:
    is_switched_off = any(str(entry.get(key)).lower() == "false" for key in SWITCHES)
    return is_switched_off or str(entry.get("disabled")).lower() == "true"


def _switched(entry: JsonObject, is_on: bool) -> JsonObject:
    switches = {key: is_on for key in SWITCHES if key in entry}
    if is_on:
        return {key: value for key, value in entry.items() if key != "disabled"} | switches
    return entry | (switches or {"disabled": True})


def _check_rates(changed: Config) -> None:
    from toolbus.policy.rate_limit import limits_of

    limits_of(changed.settings, changed.settings.aliases)


def entries_in(path: Path, kind: str) -> list[JsonObject]:
    """The file's servers or roles as they are written, with their secrets hidden."""
    written = {name: each or {} for name, each in _File(path, kind).servers.items() if isinstance(each, dict | None)}
    return [
        {"name": name, "entry": HiddenSecrets(each).shown, "revision": _digest(each), "disabled": _is_disabled(each)}
        for name, each in written.items()
    ]


class PlannedChange:
    """A change that has been made in memory and checked. Making one reads files, so do it in a thread."""

    def __init__(self, path: Path, change: Change, shown: str | None = None) -> None:
        """With `shown`, refuse a change that is not the one which had that digest."""
        self.path = path
        self.change = change
        self._file = _File(path, change.kind)
        self._original = path.read_bytes()
        self._original_text = self._file.text
        self._saved = b""
        if shown and not shown.startswith(_digest(self._original_text)):
            raise UsageError(f"{path} has changed since this was shown. Nothing was run or saved. Review it again.")
        self._before = self._present_entry()
        self.secrets = HiddenSecrets(self._before)
        self._after = self._wanted_entry()
        try:
            self._edit()
            self.config = self._file.parsed()
            if change.kind == "role":
                _check_rates(self.config)
        except UsageError as error:
            raise UsageError(self.secrets.hidden_in(str(error))) from None
        self.server = self._checked_server()
        self.shown = _digest(self._original_text) + _digest(self._file.text, self.server)
        if shown not in (None, self.shown):
            raise UsageError("This is not the change that was shown. Nothing was run or saved. Review it again.")

    def _present_entry(self) -> JsonObject | None:
        change = self.change
        entries = self._file.servers
        if change.action == "add":
            if change.name in entries:
                raise UsageError(f"{self.path} already has a {change.kind} {change.name!r}. Choose another name.")
            return None
        if change.name not in entries:
            raise not_found(change.kind, change.name, entries)
        entry = entries[change.name] or {}
        if change.action == "edit" and change.revision != _digest(entry):
            raise UsageError(f"The {change.kind} {change.name!r} has changed in the file meanwhile. Open it again.")
        return dict(entry)

    def _wanted_entry(self) -> JsonObject | None:
        """The new entry, with the file's secrets still hidden."""
        if self.change.action in ("enable", "disable"):
            return _switched(self.secrets.shown, self.change.action == "enable")
        return self.change.entry

    def _edit(self) -> None:
        file = self._file
        name = self.change.name
        entry = self.secrets.restored(self._after)
        if self._after is None:
            file.remove(name)
        elif self._before is None and self.change.kind == "server":
            file.add(name, entry)
            self._after = file.servers[name]  # A client's file has its own spelling of the keys.
        elif self._before is None:
            file.insert(name, entry)
        else:
            file.replace(name, entry)
            file.private |= HiddenSecrets(self._after).has_recognized_secret
        if self.change.kind == "server" and self.change.action in ("add", "remove"):
            file.set_terms(name, self.change.terms)
        file.check()

    def _checked_server(self) -> ServerSettings | None:
        """The settings of the server, if it is to be served."""
        name = self.change.name
        if self.change.kind != "server" or self._after is None or _is_disabled(self._after):
            return None
        if name not in self.config.settings.servers:  # In a client's file, a wrong entry is only skipped.
            notes = " ".join(note for note in self.config.notes if name in note)
            raise UsageError(self.secrets.hidden_in(notes or f"The server {name!r} would not be served."))
        return self.config.settings.servers[name]

    def describe(self) -> JsonObject:
        return {
            "file": str(self.path),
            "before": self.secrets.shown,
            "after": self._after,
            "terms": self.change.terms,
            "changed": self._file.text != self._original_text,
            "runs": self.server and action_of(self.server, self._hidden_in),
            "problem": self.server and self.server.problem,
            "shown": self.shown,
        }

    def _hidden_in(self, text: str) -> str:
        variables = self.server.variables if self.server else {}
        for name, value in variables.items():
            for secret in secrets_in(name, value):
                text = text.replace(secret, f"${{{name}}}" if secret == value else "***")
        return self.secrets.hidden_in(text)

    def save(self) -> None:
        with exclusively(self.path):
            PlannedChange(self.path, self.change, self.shown)._file.save()
            self._saved = self.path.read_bytes()

    def undo(self) -> bool:
        """Put the file back as it was, unless someone has changed it since."""
        with exclusively(self.path):
            if self.path.read_bytes() != self._saved:
                return False
            with self._file.keeping_trust():
                save(self.path, self._original)
            return True
