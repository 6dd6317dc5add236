"""The command line. It parses, calls an operation and shows the result; it decides nothing."""

import atexit
import gc
import os
import sys


def main() -> None:
    # Searching what was imported for garbage, on the way in and again on the way out, took a sixth of a command.
    gc.set_threshold(100_000, 1, 1)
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
        from toolbus.cli.showing import fail

        fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
