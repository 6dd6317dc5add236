"""Validation: a tool's arguments are checked here, so that an invalid call never reaches its server."""

from collections.abc import Awaitable
from itertools import islice

from toolbus.catalog.entry import Entry, entry_of
from toolbus.catalog.overrides import problems_for_caller
from toolbus.protocol.endpoint import Handler, Request, RequestContext
from toolbus.protocol.errors import nearest
from toolbus.protocol.headers import check_param_headers
from toolbus.protocol.json import JsonObject
from toolbus.protocol.messages import object_param
from toolbus.protocol.revisions import TOOLS_CALL
from toolbus.protocol.schema import invalid_arguments, unknown_arguments, unused_arguments
from toolbus.server.bounded_schema import BoundedSchema

# With any of these keywords, a schema may accept arguments that are not in its `properties`.
_OPEN_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "unevaluatedProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "if",
    "$ref",
}
_MAX_NAMES_CHECKED = 20  # Undeclared arguments of one call that are checked for misspellings.


def validate(request: Request, ctx: RequestContext, call_next: Handler) -> Awaitable[JsonObject]:
    if request.method != TOOLS_CALL:
        return call_next(request, ctx)
    entry = entry_of(request)
    arguments = object_param(request.params, "arguments")
    if ctx.headers is not None and entry.header_params:
        check_param_headers(entry.header_params, arguments, ctx.headers)
    schema = entry.schema
    if schema is None or not entry.settings.validate:
        return call_next(request, ctx)
    if request.valid_arguments is not arguments and not schema.accepts_at_once(arguments):
        return _validate_in_full(schema, arguments, request, ctx, call_next)
    if entry.argument_names and not entry.argument_names.issuperset(arguments):
        _refuse_misspellings(entry, arguments)
    return call_next(request, ctx)


async def _validate_in_full(
    schema: BoundedSchema, arguments: JsonObject, request: Request, ctx: RequestContext, call_next: Handler
) -> JsonObject:
    entry = entry_of(request)
    try:
        problems = await problems_for_caller(schema, arguments, entry.override, ctx.caller.name)
    except ValueError as error:
        entry.drop_schema(error)
    else:
        if problems:
            unknown = unknown_arguments(entry.definition["inputSchema"], _without_fixed(entry, arguments))
            raise invalid_arguments(entry.id, problems + unknown)
        _refuse_misspellings(entry, arguments)
    return await call_next(request, ctx)


def _without_fixed(entry: Entry, arguments: JsonObject) -> JsonObject:
    if entry.override is None:
        return arguments
    return {name: value for name, value in arguments.items() if name not in entry.override.fixed}


def undeclared_arguments(schema: JsonObject, arguments: JsonObject) -> JsonObject:
    """Return the arguments that a schema neither names nor allows through another keyword."""
    declared = schema.get("properties")
    if not declared or _OPEN_KEYWORDS & schema.keys():
        return {}
    return {name: None for name in arguments if name not in declared}


def _refuse_misspellings(entry: Entry, arguments: JsonObject) -> None:
    """Most schemas let an unknown argument pass, and a misspelled option would then be silently ignored."""
    schema = entry.definition["inputSchema"]
    unused = unused_arguments(schema, arguments)
    unknown = islice(undeclared_arguments(schema, _without_fixed(entry, arguments)), _MAX_NAMES_CHECKED)
    typos = {name: None for name in unknown if nearest(name[:100], unused, cutoff=0.8)}
    if typos:
        raise invalid_arguments(entry.id, unknown_arguments(schema, typos))
