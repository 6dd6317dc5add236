"""The protocol without I/O: the `Endpoint` shape, messages, errors, revisions, header rules and schemas."""
