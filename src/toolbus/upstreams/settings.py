"""The settings of each upstream server, and of the pool."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import unquote

from toolbus._util.units import Duration, ResultLimit, Size
from toolbus.client.secret_values import Secret, find_secrets
from toolbus.client.settings import ClientSettings
from toolbus.protocol.json import canonical
from toolbus.protocol.revisions import REVISIONS, Revision
from toolbus.upstreams.caller_references import CallerValues, keys_in, secret_names
from toolbus.upstreams.providers.base import KindSettings, Provider, absolute
from toolbus.upstreams.providers.builtin import BuiltinSettings
from toolbus.upstreams.providers.openapi import OpenApiSettings
from toolbus.upstreams.providers.process import ProcessSettings
from toolbus.upstreams.providers.python import PythonSettings
from toolbus.upstreams.providers.remote import RemoteSettings

RedactKind = Literal["secrets", "email", "card", "iban", "cn_id"]


@dataclass(frozen=True)
class Hints:
    """What you know about a tool. It overrides the tool's own annotations."""

    read_only: bool | None = None
    idempotent: bool | None = None


@dataclass(frozen=True)
class Override:
    """How callers see one tool."""

    name: str | None = None
    """Its new name. Its id is then `server:name`."""
    description: str | None = None
    """What callers read in place of the server's description."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Arguments that every call gets. Callers neither see them nor can give them."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Arguments that a call gets if it leaves them out."""

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"[\w.-]{1,128}", self.name):
            raise ValueError("name must be up to 128 letters, digits, `_`, `.` and `-`, without the server's name")
        if both := self.fixed.keys() & self.defaults.keys():
            raise ValueError(f"{min(both)!r} is in both `fixed` and `defaults`. Remove it from one")


# Each base class registers one kind of server. Put a new kind first: its keys are then documented last.
@dataclass(frozen=True)
class ServerSettings(OpenApiSettings, BuiltinSettings, PythonSettings, RemoteSettings, ProcessSettings):
    """One server. It has exactly one of `command`, `url`, `replicas`, `python`, `builtin` and `openapi`."""

    prefix: bool = True
    """Whether names are served as `server__name`."""
    tags: tuple[str, ...] = ()
    include: tuple[str, ...] = ("*",)
    """Patterns for the tools to serve."""
    exclude: tuple[str, ...] = ()
    exclude_resources: tuple[str, ...] = ()
    """Patterns for the URIs of resources that are neither listed nor read."""
    hints: dict[str, Hints] = field(default_factory=dict)
    """Overrides for the annotations of tools, by tool name or pattern."""
    overrides: dict[str, Override] = field(default_factory=dict)
    """New names, descriptions and arguments for tools, by the names that the server gives them."""
    validate: bool = True
    """Whether arguments are checked against the tools' schemas. The conditions of roles and approvals always apply."""
    scope: Literal["auto", "shared", "caller", "session"] = "auto"
    """Who gets an instance of their own. With `auto`, each named user has their own child or legacy HTTP session.
    With `shared`, all callers use one. With `caller` or `session`, each has one, which also gets the client's roots."""
    max_result: ResultLimit | None = None
    """The largest result of this server that a client gets whole, in place of the top-level `max_result`."""
    redact: tuple[RedactKind, ...] = ()
    """What to hide in this server's replies, besides what the top-level `redact` names."""
    roots: tuple[str, ...] = ()
    """Folders or `file://` URIs to offer the server as roots."""
    protocol_versions: tuple[Revision, ...] = REVISIONS

    start_timeout: Duration = 30
    """How long a start may go without an answer or progress. A child that makes progress gets 20 times this."""
    call_timeout: Duration = 60
    """How long a call may go without an answer or progress."""
    max_call_time: Duration = 3600
    """Maximum total time for a call. Progress notifications reset `call_timeout`, but not this."""
    heartbeat: Duration = 30
    """How often to check that a silent server still answers."""
    idle: Duration | None = None
    """Stop the child when it has been unused for this long, even if it has served calls and may hold state."""
    keep_alive: bool = False
    """Start the server with the gateway, and never stop it for being idle."""
    concurrency: int = 1000
    """Maximum calls in flight at once."""
    queue: int = 10_000
    """Maximum calls that wait for a free slot. More are refused."""
    memory: Size | None = None
    """Stop the child when it and its own children use more than this."""
    cpu: float | None = None
    """Stop the child when it uses more than this many cores for 5 s in a row."""
    problem: str | None = None
    """Why it cannot start, such as a variable that is not set. The configuration loader fills this in."""
    variables: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The variables that were expanded in these settings. Their names show which values are secrets."""

    @property
    def stays_up(self) -> bool:
        return self.keep_alive or self.peer  # A peer's lists must stay live.

    @property
    def caller_keys(self) -> set[str]:
        """What follows `caller.` in each `${caller...}` reference."""
        return keys_in([*self.args, *self.env.values(), *self.headers.values()])

    @property
    def caller_secrets(self) -> tuple[str, ...]:
        """The names of the secrets that each user must set."""
        return secret_names(self.caller_keys)

    def filled_with(self, values: CallerValues) -> Self:
        return replace(
            self,
            args=tuple(map(values.in_argument, self.args)),
            env={name: values.in_variable(text) for name, text in self.env.items()},
            headers={name: values.in_header(text) for name, text in self.headers.items()},
        )

    @property
    def provider(self) -> Provider:
        return self._kind().make_provider(self)

    @property
    def for_client(self) -> ClientSettings:
        return ClientSettings(
            protocol_versions=self.protocol_versions,
            call_timeout=self.call_timeout,
            max_call_time=self.max_call_time,
            roots=self.roots,
            shared=self.scope in ("auto", "shared"),
            peer=self.peer,
        )

    def with_absolute_paths(self, folder: Path) -> Self:
        """Return these settings with every relative path starting at `folder`."""
        roots = tuple(root if "://" in root else absolute(root, folder) for root in self.roots)
        cwd = self.cwd and absolute(self.cwd, folder)
        return replace(replace(self, roots=roots, cwd=cwd), **self.provider.resolve_paths(folder))

    def fingerprint(self) -> str:
        """Return a digest that changes when the server's listing may have changed.

        Digests are stored, so do not add keys here. A kind adds its own values in `Provider.fingerprint`.
        """
        launch = [self.command, self.args, self.env, self.cwd, self.url, self.replicas]
        values = [launch, self.headers, self.protocol_versions, self.provider.fingerprint()]
        return hashlib.sha256(canonical(values)).hexdigest()

    def given_secrets(self) -> list[Secret]:
        """Return the secrets in these settings, which the server must not pass on."""
        words = [*self.args, *self.provider.addresses]
        return [*find_secrets(self.env | self.headers, words), *find_secrets(self.variables)]

    def serves(self, tool: str) -> bool:
        included = any(fnmatchcase(tool, pattern) for pattern in self.include)
        return included and not any(fnmatchcase(tool, pattern) for pattern in self.exclude)

    def serves_resource(self, uri: str) -> bool:
        spellings = (uri, unquote(uri))
        return not any(fnmatchcase(each, pattern) for pattern in self.exclude_resources for each in spellings)

    def name_of(self, tool: str) -> str:
        """Return the name by which callers know one of the server's tools."""
        override = self.overrides.get(tool)
        return override.name if override and override.name else tool

    def _kind(self) -> type[KindSettings]:
        given = {key: kind for key, kind in _KINDS.items() if getattr(self, key)}
        borrowed = {key for kind in given.values() for key in kind.borrows}
        keys = [key for key in given if key not in borrowed]
        if len(keys) != 1:
            *others, last = _KINDS
            found = " and ".join(keys) or "none"
            raise ValueError(f"a server needs exactly one of {', '.join(others)} and {last}; it has {found}")
        return given[keys[0]]

    def _check_credentials(self) -> None:
        if self.login and not (self.url or self.replicas):
            raise ValueError(
                "`login` needs a `url`. To give a program each user's key, put ${caller.secret.NAME} in `env`"
            )
        if keys_in([self.command or "", self.cwd or "", self.url or "", *self.replicas, *self.roots]):
            raise ValueError("${caller...} works only in `env`, `args` and `headers`")
        if not self.caller_keys:
            return
        if self.scope == "shared":
            raise ValueError("${caller...} differs for each user, so it cannot work with `scope: shared`")
        if not self.provider.is_child and keys_in([*self.args, *self.env.values()]):
            raise ValueError("${caller...} in `env` or `args` needs a `command`")
        if not (self.url or self.replicas) and keys_in(self.headers.values()):
            raise ValueError("${caller...} in `headers` needs a `url`")
        if self.replicas and self.caller_secrets:
            raise ValueError("`replicas` are probed with no caller, so they cannot use ${caller.secret...}. Use `url`")

    def _check_overrides(self) -> None:
        tools: dict[str, str] = {}
        for tool, override in self.overrides.items():
            name = self.name_of(tool)
            if tools.setdefault(name, tool) != tool:
                raise ValueError(f"overrides give both {tools[name]!r} and {tool!r} the name {name!r}. Change one")
            if keys_in([str(override.fixed), str(override.defaults)]):
                raise ValueError("${caller...} works only in `env`, `args` and `headers`")

    def __post_init__(self) -> None:
        self.provider.check()
        if self.sandbox and not self.provider.is_child:
            raise ValueError("sandbox confines only a server with `command`. Remove it, or run the server as a command")
        self._check_credentials()
        self._check_overrides()
        if any("://" in root and not root.startswith(("file://", "${")) for root in self.roots):
            raise ValueError("a root must be a folder or a file:// URI, as MCP allows no other")
        if self.concurrency < 1 or self.queue < 0:
            raise ValueError("concurrency must be at least 1, and queue at least 0")
        if min(self.start_timeout, self.call_timeout, self.max_call_time, self.heartbeat) <= 0:
            raise ValueError("timeouts and the heartbeat must be longer than 0")
        if self.memory and self.memory < 2**20:
            raise ValueError("memory is under 1MB, so the server would always be stopped. Give a unit, as in 512MB")


# Every kind of server, by the keys that select it.
_KINDS: dict[str, type[KindSettings]] = {
    key: kind
    for kind in reversed(ServerSettings.__bases__)
    if issubclass(kind, KindSettings)
    for key in kind.selected_by
}


@dataclass(frozen=True)
class PoolSettings:
    """Limits on servers. `max_open` and `max_idle` count only the connections that can safely be closed."""

    max_open: int = 20
    """Maximum unused connections at any time."""
    max_idle: int = 5
    """Maximum unused connections after a sweep."""
    sweep: Duration = 60
    """The time between sweeps, which close unused connections."""
    starting: int = 8
    """Maximum servers that start at once."""
    max_copies: int = 200
    """Maximum instances of one server that belong to a user or a session."""
    user_idle: Duration = 1800
    """Stop a named user's instance when it has been unused for this long. A server's own `idle` overrides this."""

    def __post_init__(self) -> None:
        if min(self.starting, self.max_copies) < 1 or min(self.max_open, self.max_idle) < 0 or self.sweep <= 0:
            raise ValueError("starting, max_copies and sweep must be over 0, and max_open and max_idle at least 0")
