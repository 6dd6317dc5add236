"""The command line. Each command parses its arguments, calls an operation and shows the result."""

import atexit
import errno
import gc
import os
import sys

_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space, and try again."),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES, errno.EPERM),
        "Check its permissions. To keep state in another folder, set TOOLBUS_HOME.",
    ),
}


def main() -> None:
    # A command makes up to 200,000 objects as it starts. Collecting then and at exit would take a sixth of its time.
    gc.set_threshold(300_000, 1, 1)
    atexit.register(gc.freeze)
    from toolbus.cli.commands import app
    from toolbus.protocol.errors import McpError, UsageError

    words = sys.argv[1:]
    if len(words) > 2 and words[0] in ("-c", "--config"):  # It may come before the command, too.
        end = words.index("--") if "--" in words else len(words)
        words = [*words[2:end], *words[:2], *words[end:]]
    try:
        app(words)
    except (UsageError, McpError) as error:
        from toolbus.cli.output import fail

        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
    except OSError as error:
        if error.errno not in _FIXES:
            raise
        from toolbus.cli.output import fail

        fail(f"{error.strerror}: {error.filename or 'a file cannot be written'}. {_FIXES[error.errno]}")
