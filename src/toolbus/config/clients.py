"""One description for each MCP client: where it keeps its servers, and how it writes them."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Entry = dict[str, Any]


@dataclass(frozen=True)
class Client:
    """How one client's file differs from the most common form."""

    title: str
    user_files: tuple[str, ...] = ()
    """The user's own files. `{name}` is one of the folders in `_folders`. `toolbus install` writes to one of them."""
    project_files: tuple[str, ...] = ()
    installs_in_first_file: bool = False
    """Whether `toolbus install` always uses the first of `user_files`, instead of the first that exists."""
    root: str = "mcpServers"
    """The key that holds the servers."""
    own_format: bool = False
    """Whether all other top-level keys are the client's, so that none is read as a setting of toolbus."""
    names: tuple[str, ...] = ()
    """Patterns for the paths by which the client's file is recognized."""
    marks: tuple[str, ...] = ()
    """Keys of an entry by which the client's file is recognized under another name."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The client's keys in an entry, with toolbus's key for each."""
    unused: tuple[str, ...] = ()
    """Keys of an entry that only concern the client's own interface."""
    timeout_unit: Literal["s", "ms"] | None = None
    """The unit of `timeout`. With None, 1,000 or more is milliseconds and less is seconds."""
    bare_variables: bool = False
    """Whether `$NAME` is a variable."""
    written_keys: Mapping[str, str] = field(default_factory=dict)
    """toolbus's keys that the client spells differently, for writing an entry."""
    command_extras: Entry = field(default_factory=dict)
    """What the client needs in the entry of a command."""
    url_extras: Entry | None = field(default_factory=lambda: {"type": "http"})
    """What the client needs in the entry of an address. None if its file takes only commands."""


GENERIC = Client(
    "any client",
    renamed={"type": "transport", "envFile": "env_file", "disabledTools": "exclude"},
    unused=("description", "name"),
)
CLIENTS = {
    "claude-desktop": Client("Claude Desktop", ("{apps}/Claude/claude_desktop_config.json",), url_extras=None),
    "claude-code": Client("Claude Code", ("{claude}/.claude.json",), (".mcp.json",)),
    "cursor": Client("Cursor", ("{home}/.cursor/mcp.json",), (".cursor/mcp.json",)),
    "vscode": Client(
        "VS Code",
        ("{apps}/Code/User/mcp.json", "{apps}/Code/User/settings.json"),
        (".vscode/mcp.json",),
        installs_in_first_file=True,
        root="servers",
        names=(".vscode/*.json",),
        unused=("gallery", "version", "dev"),
    ),
    "codex": Client(
        "Codex",
        ("{codex}/config.toml",),
        (".codex/config.toml",),
        root="mcp_servers",
        names=("*.toml",),
        renamed={
            "http_headers": "headers",
            "enabled_tools": "include",
            "disabled_tools": "exclude",
            "startup_timeout_sec": "start_timeout",
            "tool_timeout_sec": "call_timeout",
        },
        unused=("required",),
        written_keys={"headers": "http_headers"},
        url_extras={},
    ),
    "gemini": Client(
        "Gemini CLI",
        ("{home}/.gemini/settings.json",),
        (".gemini/settings.json",),
        names=("settings.json", "*gemini*.json"),
        marks=("httpUrl", "trust", "includeTools", "excludeTools"),
        renamed={"httpUrl": "url", "includeTools": "include", "excludeTools": "exclude"},
        unused=("trust",),
        timeout_unit="ms",
        bare_variables=True,
        written_keys={"url": "httpUrl"},
        url_extras={},
    ),
    "windsurf": Client(
        "Windsurf",
        ("{home}/.codeium/windsurf/mcp_config.json",),
        renamed={"serverUrl": "url"},
        written_keys={"url": "serverUrl"},
        url_extras={},
    ),
    "opencode": Client(
        "OpenCode",
        ("{config}/opencode/opencode.json", "{config}/opencode/opencode.jsonc"),
        ("opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc"),
        root="mcp",
        own_format=True,
        names=("opencode.json", "opencode.jsonc"),
        renamed={"environment": "env"},
        timeout_unit="ms",
        written_keys={"env": "environment"},
        command_extras={"type": "local"},
        url_extras={"type": "remote"},
    ),
    "zed": Client(
        "Zed",
        ("{zed}/settings.json",),
        (".zed/settings.json",),
        root="context_servers",
        own_format=True,
        names=(".zed/settings.json", "zed/settings.json"),
        unused=("source", "settings"),
        url_extras={},
    ),
    "cline": Client(
        "Cline",
        (
            "{apps}/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json",
            "{home}/.cline/data/settings/cline_mcp_settings.json",
        ),
        names=("cline_mcp_settings.json",),
        marks=("autoApprove", "transportType"),
        renamed={"transportType": "transport", "timeoutSeconds": "call_timeout"},
        unused=("autoApprove",),
        timeout_unit="s",
        url_extras={"type": "streamableHttp"},
    ),
    "roo": Client(
        "Roo Code",
        ("{apps}/Code/User/globalStorage/rooveterinaryinc.roo-cline/settings/mcp_settings.json",),
        (".roo/mcp.json",),
        names=("mcp_settings.json", ".roo/mcp.json"),
        marks=("alwaysAllow", "watchPaths"),
        unused=("alwaysAllow", "watchPaths"),
        timeout_unit="s",
        url_extras={"type": "streamable-http"},
    ),
    "copilot": Client(
        "Copilot CLI",
        ("{copilot}/mcp-config.json",),
        (".github/mcp.json",),
        names=("mcp-config.json", ".github/mcp.json"),
        renamed={"tools": "include"},
        timeout_unit="ms",
        bare_variables=True,
        command_extras={"type": "local", "tools": ["*"]},
        url_extras={"type": "http", "tools": ["*"]},
    ),
    "cherry-studio": Client(
        "Cherry Studio",  # It keeps its servers in a database, and imports and exports them as JSON.
        names=("*cherry*.json",),
        marks=("isActive", "baseUrl", "longRunning"),
        renamed={"baseUrl": "url"},
        unused=(
            *("id", "provider", "providerUrl", "logoUrl", "reference", "searchKey", "configSample", "shouldConfig"),
            *("dxtVersion", "dxtPath", "installSource", "installedAt", "isTrusted", "trustedAt", "longRunning"),
            "disabledAutoApproveTools",
        ),
        timeout_unit="s",
        url_extras={"type": "streamableHttp"},
    ),
    "continue": Client(
        "Continue",
        ("{home}/.continue/mcpServers/toolbus.json", "{home}/.continue/config.yaml", "{home}/.continue/config.json"),
        (".continue/mcpServers/*.yaml", ".continue/mcpServers/*.json"),
        installs_in_first_file=True,
        own_format=True,
        names=(".continue/*", ".continue/mcpServers/*"),
        unused=("serverName", "faviconUrl"),
    ),
    "goose": Client(
        "Goose",
        ("{goose}/config.yaml",),
        root="extensions",
        own_format=True,
        names=("goose/config.yaml",),
        renamed={"cmd": "command", "envs": "env", "uri": "url", "available_tools": "include"},
        unused=("bundled", "display_name"),
        timeout_unit="s",
        written_keys={"command": "cmd", "env": "envs", "url": "uri"},
        command_extras={"type": "stdio", "enabled": True},
        url_extras={"type": "streamable_http", "enabled": True},
    ),
}
CONTINUE = CLIENTS["continue"]
GOOSE = CLIENTS["goose"]
OPENCODE = CLIENTS["opencode"]
ZED = CLIENTS["zed"]

# The keys of an entry, in any client's file, that say how to reach the server.
_LAUNCH_KEYS = ("command", "cmd", "url", "uri", "httpUrl", "serverUrl", "baseUrl")
_CLIENT_FOLDERS = (
    *(".vscode", ".cursor", ".gemini", ".codex", ".claude", ".windsurf", ".roo", ".kiro"),
    *(".zed", ".opencode", ".continue", ".github", ".copilot"),
)


def _folders() -> dict[str, Path]:
    def chosen(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default)

    home = Path.home()
    config = chosen("XDG_CONFIG_HOME", home / ".config")
    folders = {
        "home": home,
        "config": config,
        "apps": config,
        "zed": config / "zed",
        "goose": config / "goose",
        "claude": chosen("CLAUDE_CONFIG_DIR", home),
        "codex": chosen("CODEX_HOME", home / ".codex"),
        "copilot": chosen("COPILOT_HOME", home / ".copilot"),
    }
    roaming = chosen("APPDATA", home / "AppData/Roaming")
    by_system = {
        "darwin": {"apps": home / "Library/Application Support"},
        "win32": {"apps": roaming, "zed": roaming / "Zed", "goose": roaming / "Block/goose/config"},
    }
    return folders | by_system.get(sys.platform, {})


def user_files(client: Client) -> list[Path]:
    folders = _folders()
    return [Path(each.format_map(folders)) for each in client.user_files]


def is_user_file(path: Path | None) -> bool:
    folders = _folders()
    return any(path == Path(each.format_map(folders)) for client in CLIENTS.values() for each in client.user_files)


def client_files() -> list[tuple[str, Path]]:
    """The clients' files that exist: those of the current folder first, then the user's own."""
    known: dict[Path, str] = {}
    for client in CLIENTS.values():
        for pattern in client.project_files:
            known |= dict.fromkeys(sorted(Path.cwd().glob(pattern)), client.title)
    for client in CLIENTS.values():
        known |= dict.fromkeys(user_files(client), client.title)
    return [(title, path) for path, title in known.items() if os.path.isfile(path)]


def project_folder(path: Path) -> Path:
    if path.match(".continue/mcpServers/*"):
        return path.parents[2]
    return path.parent.parent if path.parent.name in _CLIENT_FOLDERS else path.parent


def looks_like_server(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str | list) for key in _LAUNCH_KEYS)


def entries_in(section: Any) -> list[Entry]:
    """The entries in a mapping or a list of servers."""
    values = list(section.values()) if isinstance(section, dict) else section
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def recognize(data: Entry, path: Path | None) -> Client:
    """Tell whose file this is: by its layout, or else by its path, or else by the keys of its entries."""
    if by_layout := _by_layout(data):
        return by_layout
    has_common_root = "mcpServers" in data or "servers" in data
    # Longer patterns come first: Zed's `settings.json` is in a folder of its own, and Gemini CLI's may be anywhere.
    patterns = [(pattern, client) for client in CLIENTS.values() for pattern in client.names]
    for pattern, client in sorted(patterns, key=lambda pair: -pair[0].count("/")):
        if path and Path(str(path).lower()).match(pattern) and _may_be(client, data, has_common_root):
            return client
    keys = {key for entry in entries_in(data.get("mcpServers", data)) for key in entry}
    return next((client for client in CLIENTS.values() if keys.intersection(client.marks)), GENERIC)


def _may_be(client: Client, data: Entry, has_common_root: bool) -> bool:
    return client.root in data or not has_common_root


def _by_layout(data: Entry) -> Client | None:
    if "context_servers" in data:
        return ZED
    if "servers" in data:
        return None
    if isinstance(data.get("mcpServers"), list) and not any(
        "isActive" in each for each in entries_in(data["mcpServers"])
    ):
        return CONTINUE
    if "mcpServers" in data:
        return None
    if any("type" in entry for entry in entries_in(data.get("extensions"))):
        return GOOSE
    section = data.get("mcp")
    if isinstance(section, dict):
        if any(map(looks_like_server, section.values())) or "opencode" in str(data.get("$schema")):
            return OPENCODE
        if any(entry.get("type") in ("local", "remote") for entry in entries_in(section.get("servers"))):
            return OPENCODE
    return None


def written_for(client: Client, name: str, entry: Entry) -> Entry:
    """Rewrite an entry in toolbus's keys as the client wants it in its file."""
    extras = dict((client.url_extras or {}) if "url" in entry else client.command_extras)
    if entry.get("transport") == "sse" and "type" in extras and client is not OPENCODE:
        extras["type"] = "sse"
    written = extras | {client.written_keys.get(key, key): value for key, value in entry.items()}
    if client is OPENCODE and "command" in written:
        written["command"] = [written["command"], *written.pop("args", ())]
    if client is GOOSE:
        written["name"] = name
    return written
