"""Rewriting a result for a client whose older protocol revision cannot express it."""

from typing import Any

from toolbus.protocol.json import JsonObject
from toolbus.protocol.revisions import CONTENT_SINCE, PROMPTS_GET, TOOL, TOOLS_CALL
from toolbus.protocol.unparsed import is_object, is_unparsed, parsed

_KNOWS_ALL_CONTENT = max(CONTENT_SINCE.values())


def downgrade(method: str, result: JsonObject, version: str) -> JsonObject:
    if version < _KNOWS_ALL_CONTENT:
        result = parsed(result)
    if method == TOOLS_CALL:
        if "structuredContent" in result and not _is_object(value := result["structuredContent"]):
            result = result | {"structuredContent": {"result": value}}
        if version < _KNOWS_ALL_CONTENT and isinstance(blocks := result.get("content"), list):
            result = result | {"content": [_block(block, version) for block in blocks]}
    elif (
        method == PROMPTS_GET and version < _KNOWS_ALL_CONTENT and isinstance(messages := result.get("messages"), list)
    ):
        result = result | {"messages": [_message(message, version) for message in messages]}
    elif method == TOOL.method:
        result = result | {"tools": [_tool(tool) for tool in result["tools"]]}
    return result


def _is_object(structured: Any) -> bool:
    return type(structured) is dict or (is_unparsed(structured) and is_object(structured))


def _tool(tool: JsonObject) -> JsonObject:
    """Legacy clients refuse a whole list over one output schema that is not an object's."""
    if "outputSchema" not in tool or tool["outputSchema"].get("type") == "object":
        return tool
    return {name: value for name, value in tool.items() if name != "outputSchema"}


def _message(message: Any, version: str) -> Any:
    if not isinstance(message, dict):
        return message
    return message | {"content": _block(message.get("content"), version)}


def _block(block: Any, version: str) -> Any:
    if not isinstance(block, dict) or CONTENT_SINCE.get(str(block.get("type")), "") <= version:
        return block
    if block["type"] == "audio":
        sound = {"uri": "audio:result", "mimeType": block.get("mimeType"), "blob": block.get("data")}
        return {"type": "resource", "resource": sound}
    return {"type": "text", "text": f"{block.get('name')}: {block.get('uri')}"}
