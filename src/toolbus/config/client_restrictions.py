"""Applies the restrictions that a client keeps outside its servers' entries."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from toolbus.config.clients import OPENCODE, ZED, Entry, entries_in
from toolbus.config.document import Document

Rule = tuple[str, bool]  # A pattern for tools' names or for URIs, and whether they are allowed. The last match decides.

_WRITTEN_AS_UNDERSCORE = "[!a-zA-Z0-9-]"  # The characters that OpenCode writes as `_` in a name.
_READ_RESOURCE = "opencode_read_mcp_resource"
_LIST_RESOURCES = "opencode_list_mcp_resources"
_DISABLING_KEYS = ("excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers")
RESTRICTION_KEYS = (*_DISABLING_KEYS, "allowMCPServers")


class _Permission(NamedTuple):
    """One of OpenCode's rules. Its action and its resource are patterns."""

    action: str
    resource: str
    allowed: bool
    version: int


def restrict(document: Document, data: Entry) -> None:
    if document.client is OPENCODE:
        _restrict_opencode(document, data)
    elif document.client is ZED:
        for name, written in document.servers.items():
            _apply(document, written.entry, written.at, _zed_profile_rules(document, data, name))
            _apply(document, written.entry, written.at, _zed_permission_rules(document, data, name))
    else:
        _disable_listed_servers(document, data)


def _disable_listed_servers(document: Document, data: Entry) -> None:
    section = document.mapping(data.get("mcp"), "mcp")
    off = document.names(section.get("excluded"), "mcp.excluded")
    for key in _DISABLING_KEYS:
        off += document.names(data.get(key), key)
    on = document.names(section.get("allowed") or data.get("allowMCPServers"), "mcp.allowed")
    for name, written in document.servers.items():
        if name in off or (on and name not in on):
            written.entry["disabled"] = True


def _restrict_opencode(document: Document, data: Entry) -> None:
    """The top-level rules apply first, and then those of the default agent. Policies can only take tools away."""
    agent = str(data.get("default_agent", "build"))
    sections = [data, *(_section(document, data, key, agent) for key in ("agent", "agents"))]
    permissions = [rule for section in sections for rule in _opencode_rules(document, section)]
    tool_permissions = [(rule.action, rule.allowed) for rule in permissions if rule.resource == "*"]
    policies = [
        *entries_in(_section(document, data, "experimental").get("policies")),
        *entries_in(data.get("policies")),
    ]
    tool_policies = [(resource.removesuffix(":*"), allowed) for resource, allowed in _statements(policies, "tool.use")]
    resource_policies = [_as_permission(*each) for each in _statements(policies, "tool.use")]
    server_policies = _statements(policies, "mcp.use") + [
        (resource.removeprefix("mcp:"), allowed)
        for resource, allowed in _statements(policies, "integration.use")
        if resource.startswith("mcp:")
    ]
    for name, written in document.servers.items():
        decisions = [allowed for pattern, allowed in server_policies if fnmatchcase(name, pattern)]
        if decisions and not decisions[-1]:
            written.entry["disabled"] = True
        for rules in (tool_permissions, tool_policies):
            _apply(document, written.entry, written.at, _opencode_rules_for(name, rules))
        for each in (permissions, resource_policies):
            _exclude_resources(document, written.entry, written.at, _opencode_resource_rules(name, each))
            if not _may_list_resources(name, each):  # toolbus cannot read a resource without also listing it.
                _exclude_resources(document, written.entry, written.at, [("*", False)])


def _as_permission(pattern: str, allowed: bool) -> _Permission:
    action, _, resource = pattern.partition(":")
    return _Permission(action, resource or "*", allowed, 2)


def _opencode_resource_rules(server: str, permissions: list[_Permission]) -> list[Rule]:
    """Version 1 asks for `read` of `mcp:server:URI`. Version 2 has an action of its own, for `server:URI`."""
    rules: list[Rule] = []
    for rule in permissions:
        patterns = []
        if rule.version == 1 and fnmatchcase("read", rule.action):
            patterns = _after_prefix(rule.resource, f"mcp:{server}:")
        elif any(fnmatchcase(action, rule.action) for action in (_READ_RESOURCE, "read_mcp_resource")):
            patterns = _after_prefix(rule.resource, f"{server}:")
        rules += [(pattern.replace("[", "[[]"), rule.allowed) for pattern in patterns]
    return rules


def _may_list_resources(server: str, permissions: list[_Permission]) -> bool:
    """A rule for all actions is left out: it applies to reading too, and a later rule may allow that again."""
    about_listing = [rule for rule in permissions if rule.action != "*" and fnmatchcase(_LIST_RESOURCES, rule.action)]
    decisions = [rule.allowed for rule in about_listing if fnmatchcase(server, rule.resource)]
    return not decisions or decisions[-1]


def _exclude_resources(document: Document, entry: Entry, at: str, rules: list[Rule]) -> None:
    """An exception to a wider denial cannot be expressed, so the denial stays."""
    excluded: list[str] = []
    for pattern, allowed in rules:
        if allowed:
            lifted = _covered(excluded, [pattern])
            excluded = [each for each in excluded if each not in lifted]
        else:
            excluded.append(pattern)
    if "*" in excluded and rules[-1][1]:
        document.notes.append(f"{at} serves no resources: toolbus cannot allow some of those that a rule denies.")
    if excluded:
        own = document.names(entry.get("exclude_resources"), f"{at}.exclude_resources")
        entry["exclude_resources"] = list(dict.fromkeys([*own, *excluded]))


def _statements(policies: list[Entry], action: str) -> list[Rule]:
    chosen = [each for each in policies if each.get("action") == action]
    return [(str(each.get("resource")), each.get("effect") != "deny") for each in chosen]


def _opencode_rules_for(server: str, rules: list[Rule]) -> list[Rule]:
    """OpenCode's patterns match `server_tool`, where `_` also stands for each character such as `.` or `/`."""
    prefix = re.sub("[^a-zA-Z0-9-]", "_", server) + "_"
    return [
        (rest.replace("_", _WRITTEN_AS_UNDERSCORE), allowed)
        for pattern, allowed in rules
        for rest in _after_prefix(pattern, prefix)
    ]


def _opencode_rules(document: Document, data: Entry) -> list[_Permission]:
    """What OpenCode asks about is allowed: asking is the client's part."""
    rules = [
        _Permission(pattern, "*", document.flag(on, f"tools.{pattern}", default=True), 1)
        for pattern, on in document.mapping(data.get("tools"), "tools").items()
    ]
    permission = data.get("permission")
    effects = {"*": permission} if isinstance(permission, str) else document.mapping(permission, "permission")
    for action, by_resource in effects.items():
        for resource, effect in (by_resource if isinstance(by_resource, dict) else {"*": by_resource}).items():
            if action != "*" or effect == "deny":  # A general permission does not undo what `tools` turns off.
                rules.append(_Permission(action, resource, effect != "deny", 1))
    for rule in entries_in(data.get("permissions")):
        resource = str(rule.get("resource", "*"))
        rules.append(_Permission(str(rule.get("action")), resource, rule.get("effect") != "deny", 2))
    return rules


def _after_prefix(pattern: str, prefix: str) -> list[str]:
    """The patterns that the rest of a name must match, if the name starts with `prefix` and is to match `pattern`."""
    positions = {0}
    for letter in prefix:
        reached = set()
        for position in positions:
            while pattern[position : position + 1] == "*":
                reached.add(position)
                position += 1
            if pattern[position : position + 1] in (letter, "?"):
                reached.add(position + 1)
        positions = reached
    return [pattern[position:] for position in sorted(positions) if pattern[position:]]


def _section(document: Document, data: Entry, *keys: str) -> Entry:
    for depth, key in enumerate(keys, 1):
        data = document.mapping(data.get(key), ".".join(keys[:depth]))
    return data


def _zed_profile_rules(document: Document, data: Entry, server: str) -> list[Rule]:
    """The tools of the default profile. Of Zed's own profiles, only `write` has the servers' tools."""
    if document.flag(data.get("disable_ai"), "disable_ai", default=False):
        return [("*", False)]
    name = str(_section(document, data, "agent").get("default_profile", "write"))
    profile = _section(document, data, "agent", "profiles", name)
    if not profile and name not in ("ask", "minimal"):
        return []
    at = f"agent.profiles.{name}"
    has_all = document.flag(profile.get("enable_all_context_servers"), at, default=name == "write")
    tools = _section(document, data, "agent", "profiles", name, "context_servers", server, "tools")
    return [("*", has_all), *((tool, document.flag(on, at, default=True)) for tool, on in tools.items())]


def _zed_permission_rules(document: Document, data: Entry, server: str) -> list[Rule]:
    """A tool's own `default` replaces the general one."""
    rules = [("*", _section(document, data, "agent", "tool_permissions").get("default") != "deny")]
    prefix = f"mcp:{server}:"
    for tool in _section(document, data, "agent", "tool_permissions", "tools"):
        effect = _section(document, data, "agent", "tool_permissions", "tools", tool).get("default")
        if effect and tool.startswith(prefix):
            rules.append((tool.removeprefix(prefix), effect != "deny"))
    return rules


def _apply(document: Document, entry: Entry, at: str, rules: list[Rule]) -> None:
    """Narrow an entry's `include` and `exclude` by rules. Where these cannot say the same, they allow less."""
    include = ["*"]
    exclude: list[str] = []
    for pattern, allowed in rules:
        if pattern == "*":
            include = ["*"] if allowed else []
            exclude = []
        elif allowed:
            include.append(pattern)
            exclude = [each for each in exclude if each != pattern]
        else:
            exclude.append(pattern)
    if "*" not in include:
        before = document.names(entry.get("include", "*"), f"{at}.include")
        entry["include"] = list(dict.fromkeys([*_covered(include, before), *_covered(before, include)]))
        if before and not entry["include"]:
            document.notes.append(f"{at} serves no tools, because the file turns all of them off.")
    if exclude:
        entry["exclude"] = [*document.names(entry.get("exclude"), f"{at}.exclude"), *exclude]


def _covered(patterns: Sequence[str], others: Sequence[str]) -> list[str]:
    """The patterns that certainly match nothing that `others` do not match."""

    def covers(other: str, pattern: str) -> bool:
        if not re.search(r"[*?\[]", pattern):
            return fnmatchcase(pattern, other)
        return pattern == other or (other.endswith("*") and pattern.startswith(other[:-1]))

    return [pattern for pattern in patterns if any(covers(other, pattern) for other in others)]
