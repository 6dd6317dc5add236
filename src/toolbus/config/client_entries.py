"""Translates one server's entry to toolbus's keys.

People paste entries from one client's file into another's, so every client's keys are read in every file. Only units
and the syntax of variables depend on whose file it is.
"""

import re
from dataclasses import fields
from typing import Any

from toolbus.config.clients import CLIENTS, CONTINUE, GENERIC, GOOSE, OPENCODE, ZED, Entry
from toolbus.config.document import Document, is_comment
from toolbus.config.interpolation import map_text
from toolbus.protocol.errors import UsageError
from toolbus.protocol.revisions import LEGACY
from toolbus.text.settings_loader import build, plain
from toolbus.upstreams.settings import ServerSettings

DERIVED = ("problem", "options", "variables")  # Fields of a server that no file may write.
SERVER_KEYS = (*(each.name for each in fields(ServerSettings) if each.name not in DERIVED), "env_file", "disabled")

_EVERY_CLIENT = (GENERIC, *CLIENTS.values())
_RENAMED = {theirs: ours for client in _EVERY_CLIENT for theirs, ours in client.renamed.items()}
_UNUSED = {key for client in _EVERY_CLIENT for key in client.unused}
SWITCHES = ("enabled", "isActive")  # Some clients' files have one of these in place of `disabled`.
_VARIABLE_KEYS = ("env_vars", "env_keys", "env_http_headers", "bearer_token_env_var", "registryUrl")
_START_TIMEOUTS_IN_MS = ("startup_timeout_ms", "connectionTimeout")
_CONVERTED = (*SWITCHES, *_VARIABLE_KEYS, *_START_TIMEOUTS_IN_MS, "sandboxEnabled")
# Some clients fall back to SSE when the type is `http`, so their files rely on probing.
_TRANSPORTS = dict.fromkeys(("stdio", "local", "remote", "http"), "auto") | {"streamablehttp": "http", "sse": "sse"}
_TYPES_INSIDE_CLIENT = ("builtin", "platform", "frontend", "inline_python", "inMemory")


def is_switched_off(document: Document, theirs: Entry, at: str) -> bool:
    return not all(document.flag(theirs.get(key), f"{at}.{key}", default=True) for key in SWITCHES)


def why_only_the_client_can_run(document: Document, theirs: Entry) -> str | None:
    if theirs.get("type") in _TYPES_INSIDE_CLIENT:
        return "it is built into the client."
    if document.client is ZED and "command" not in theirs and "url" not in theirs:
        return "it is a Zed extension, which only Zed can start."
    if document.client is CONTINUE and "uses" in theirs:
        return "`uses` names a block that only Continue can fetch. Write its command or address instead."
    if plain(theirs.get("sandboxEnabled")) and not theirs.get("sandbox"):
        return "it must run in VS Code's sandbox. Give it toolbus's `sandbox` key too."
    return None


def translate_entry(document: Document, theirs: Entry, at: str) -> Entry:
    theirs = _flattened(document, _with_our_variables(document, theirs), at)
    entry = _with_our_keys(document, theirs, at)
    if is_switched_off(document, theirs, at):
        entry["disabled"] = True
    for key in _START_TIMEOUTS_IN_MS:
        if theirs.get(key):
            entry.setdefault("start_timeout", f"{theirs[key]}ms")
    for key, more in (("env", _more_env(document, theirs, at)), ("headers", _more_headers(document, theirs, at))):
        merged = more | document.mapping(entry.get(key), f"{at}.{key}")
        if merged or key in entry:  # In VS Code, null leaves a variable unset.
            entry[key] = {name: each for name, each in merged.items() if each is not None or not document.foreign}
    if document.client is GOOSE and "url" in entry:
        return _with_own_variables_filled(entry)
    return entry


def _with_our_variables(document: Document, theirs: Entry) -> Entry:
    def respell(text: str) -> str:
        if document.client is OPENCODE:
            text = re.sub(r"(?<!\$)\{env:(\w+)\}", r"${\1:-}", text)
            return re.sub(r"(?<!\$)\{file:[^{}]+\}", r"$\g<0>", text)
        if document.client is CONTINUE:
            return re.sub(r"\$\{\{\s*(?:secrets|inputs)\.(\w+)\s*\}\}", r"${\1}", text)
        return text

    return dict(map_text(theirs, respell))


def _flattened(document: Document, theirs: Entry, at: str) -> Entry:
    """Bring nested values to the top of the entry, and remove the keys that stand for nothing."""
    if isinstance(theirs.get("transport"), dict):  # Cline and Continue
        theirs |= theirs.pop("transport")
    if isinstance(theirs.get("command"), dict):  # Zed
        nested = theirs.pop("command")
        theirs |= {"command" if key == "path" else key: value for key, value in nested.items()}
    if document.foreign and isinstance(theirs.get("command"), list) and theirs["command"]:  # OpenCode
        program, *args = theirs["command"]
        theirs["command"] = program
        theirs["args"] = [*args, *document.names(theirs.get("args"), f"{at}.args")]
    if document.client is OPENCODE:
        theirs |= _opencode_settings(theirs)
    if document.client in (OPENCODE, ZED):
        theirs |= _login_settings(document, theirs, at)
    if document.client is ZED:
        theirs.pop("remote", None)  # It says on which machine Zed starts the server.
    if "disabledTools" in theirs:
        names = document.names(theirs["disabledTools"], f"{at}.disabledTools")
        theirs["disabledTools"] = [*names, *filter(None, map(_pattern_for_cherry_id, names))]
    if document.client is CONTINUE:
        options = document.mapping(theirs.pop("requestOptions", None), f"{at}.requestOptions")
        headers = document.mapping(options.pop("headers", None), f"{at}.requestOptions.headers")
        if key := theirs.pop("apiKey", None):
            headers["Authorization"] = f"Bearer {key}"
        if headers:
            theirs["headers"] = headers
        theirs |= {f"requestOptions.{key}": value for key, value in options.items()}
    if not theirs.get("available_tools"):  # In Goose, an empty list allows every tool.
        theirs.pop("available_tools", None)
    if document.foreign:  # Forms in a client's interface leave the fields that were not filled in.
        theirs = {
            key: value for key, value in theirs.items() if value != "" or key not in ("command", "url", "baseUrl")
        }
    if "httpUrl" in theirs or "baseUrl" in theirs:
        theirs.pop("url", None)
    return theirs


def _pattern_for_cherry_id(name: str) -> str | None:
    """Cherry Studio also writes the tool `search_issues` as `mcp__server__searchIssues`, and all tools as `...__*`."""
    found = re.fullmatch(r"mcp__.+?__(\*|[a-zA-Z0-9_]+)", name)
    if found is None:
        return None
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]|[0-9]+", found[1])
    in_any_case = [re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word.lower()) for word in words]
    return "*".join(in_any_case) or "*"


def _opencode_settings(theirs: Entry) -> Entry:
    found: Entry = dict.fromkeys(("codemode", "pool", "protocol"))
    if isinstance(theirs.get("timeout"), dict):
        found["timeout"] = theirs["timeout"].get("execution", theirs["timeout"].get("request"))
        found["startup_timeout_ms"] = theirs["timeout"].get("startup")
    if theirs.get("protocol") not in (None, "auto"):
        found["protocol_versions"] = list(LEGACY) if theirs["protocol"] == "legacy" else [theirs["protocol"]]
    return found


def _login_settings(document: Document, theirs: Entry, at: str) -> Entry:
    found: Entry = {"oauth": None}
    if isinstance(theirs.get("oauth"), dict):
        oauth = {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in theirs["oauth"].items()}
        login: Entry = {key: oauth[key] for key in ("client_id", "client_secret", "redirect_uri") if key in oauth}
        if "scope" in oauth:
            login["scopes"] = build(str, oauth["scope"], document.source, f"{at}.oauth.scope").split()
        found["login"] = login or None
    return found


def _with_our_keys(document: Document, theirs: Entry, at: str) -> Entry:
    entry: Entry = {}
    for key, value in theirs.items():
        ours = _RENAMED.get(key, key)
        if key == "tools" and (isinstance(value, dict) or not document.foreign):
            ours = key  # Only Copilot's list is a restriction. Codex has a table of other settings under this key.
        if value is None or key in _CONVERTED or is_comment(key) or (key in _UNUSED and key not in SERVER_KEYS):
            continue
        if key == "timeout" and document.foreign:
            entry.setdefault("call_timeout", _in_seconds(plain(value), document.client.timeout_unit))
        elif ours in SERVER_KEYS or (theirs.get("builtin") and key not in DERIVED):
            if ours == "transport" and (key, value) != ("transport", "http"):
                value = _TRANSPORTS.get(re.sub(r"[-_\s]", "", str(value).lower()), value)
            if ours != "transport" and entry.get(ours, value) != value:
                raise UsageError(f"{document.source}: {at}: {key!r} and another key both set {ours!r}. Remove one.")
            if (ours, value) != ("transport", "auto"):
                entry[ours] = value
        else:
            known = [*SERVER_KEYS, *_RENAMED, *_CONVERTED] if document.foreign else [*SERVER_KEYS, "enabled"]
            document.check(key, [each for each in known if each != key], at)
            document.notes.append(f"{at}: the key {key!r} is not one that toolbus uses, and is ignored.")
    return entry


def _in_seconds(timeout: Any, unit: str | None) -> Any:
    if not re.fullmatch(r"\d+(\.\d*)?", str(timeout).strip()):
        return timeout
    in_ms = unit == "ms" if unit else float(timeout) >= 1000
    return float(timeout) / 1000 if in_ms else timeout


def _more_env(document: Document, theirs: Entry, at: str) -> Entry:
    passed = build(tuple[str | dict[str, str], ...], theirs.get("env_vars"), document.source, f"{at}.env_vars")
    optional = [each if isinstance(each, str) else each.get("name", "") for each in passed]
    env = {name: f"${{{name}:-}}" for name in optional}
    env |= {name: f"${{{name}}}" for name in document.names(theirs.get("env_keys"), f"{at}.env_keys")}
    if index := theirs.get("registryUrl"):  # Cherry Studio's choice of a package index.
        is_python = re.search(r"\buvx?\b", str(theirs.get("command")))
        env["UV_DEFAULT_INDEX" if is_python else "NPM_CONFIG_REGISTRY"] = index
    return env


def _more_headers(document: Document, theirs: Entry, at: str) -> Entry:
    by_header = document.mapping(theirs.get("env_http_headers"), f"{at}.env_http_headers")
    headers = {header: f"${{{name}:-}}" for header, name in by_header.items()}
    if token := theirs.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{token}}}"
    return headers


def _with_own_variables_filled(entry: Entry) -> Entry:
    """In Goose, the variables of a remote server are there to be used in its address and headers."""
    values = entry.pop("env", {})

    def fill(found: re.Match[str]) -> str:
        return str(values.get(found[1] or found[2], found[0]))

    return dict(map_text(entry, lambda text: re.sub(r"\$\{(\w+)\}|\$(\w+)", fill, text)))
