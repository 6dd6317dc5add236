"""Finding the lines of a program's stderr that say why it failed. A stack trace often buries them."""

import re

from toolbus.client.stdout_parsing import mentions_message

_MOST_LINES = 3
_STYLES = (
    # Node, Python and Java name the type of an exception. Python draws a group of them behind bars.
    r"(?:\| |Uncaught |Exception in thread .{1,80}? )?[\w.$]{0,200}(?:Error|Exception)(?: \[\w+\])?(?::.*|$)",
    r"(?<=\n)[a-z_]\w{0,50}(?:\.\w{1,50}){1,9}: .*",  # A Python exception with any name, after its module's.
    r"Caused by:\s{1,20}.*",  # Java, uv and Rust.
    r"(?:panic|fatal error|fatal|error|ERROR|FATAL): .*",  # Go, uv and pip.
    r"thread .{1,80} panicked at (?:.*:\n)?.*",  # Rust puts the message on the next line.
    r"(?:\u00d7|[├╰]─▶) .*(?:\n {6}\S.*){0,3}",  # uv wraps its lines.
    r"(?:docker: |Error response from daemon|Cannot connect to the Docker|failed to connect to the docker).*",
    r".{1,200}: (?:command )?not found$",  # A shell.
)
_CAUSE = re.compile(rf"^[ \t]{{0,20}}({'|'.join(_STYLES)})", re.MULTILINE)
# npm starts every line of its report in the same way, and gives the cause before its advice.
_NPM = re.compile(r"^npm (?:error|ERR!) (?!(?:code|errno|syscall|path|A complete log|command failed)\b)\S.*", re.M)
_COMPLAINT = re.compile(r"\b(?:error|fatal|failed|cannot|missing|required|denied|invalid|not set)\b", re.IGNORECASE)
_BROKEN_NPX_FOLDER = re.compile(
    r"(?:ENOENT|ENOTEMPTY|Cannot find (?:package|module)).{0,300}?[ '](/[^'\n]{0,300}?/_npx/[0-9a-f]+)/"
)


def causes(stderr: str) -> list[str]:
    """The likely causes, each on one line, in the order in which they were written."""
    found = _CAUSE.findall(stderr) or _NPM.findall(stderr)[:_MOST_LINES]
    if not found:
        unindented = (line for line in stderr.splitlines() if line[:1].strip())
        # A wrapper may log the server's messages, and their schemas have words such as "required".
        found = [line for line in unindented if _COMPLAINT.search(line) and not mentions_message(line.encode())]
    distinct = dict.fromkeys(" ".join(line.split()) for line in found)
    return list(distinct)[-_MOST_LINES:]


def advice(stderr: str) -> list[str]:
    """The fix for a failure whose own message does not give one."""
    if broken := _BROKEN_NPX_FOLDER.search(stderr):
        return [f"A download may have been cut off. Delete the folder {broken[1]}, and npx will download it again."]
    return []
