"""The script that starts a sandboxed command: `bubblewrap COMMAND...`, or `landlock RULES COMMAND...`.

It does not import toolbus, because under bubblewrap it runs inside the sandbox.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

_GUARD = 'exec >/dev/null 2>&1; read group || exit; read _; kill -KILL -"$group"'


def _variables(proxy_port: int, temporary: str) -> dict[str, str]:
    proxy = f"http://127.0.0.1:{proxy_port}"
    proxies = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "ALL_PROXY": proxy, "NO_PROXY": ""}
    lower_case = {name.lower(): value for name, value in proxies.items()}
    return proxies | lower_case | {"NODE_USE_ENV_PROXY": "1", "TMPDIR": temporary, "TMP": temporary, "TEMP": temporary}


def _inside_bubblewrap(command: list[str]) -> None:
    """Open the proxy's port in the sandbox's own network, hand it to the gateway, and become the command."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as gateway:
        port = listener.getsockname()[1]
        gateway.connect("/dev/toolbus/handover")
        socket.send_fds(gateway, [b"."], [listener.fileno()])
    for ignored in (signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(command[0], command, dict(os.environ) | _variables(port, "/tmp"))


def _with_landlock(rules_json: str, command: list[str]) -> None:
    """Run the command, and stay as the supervisor that checks its connections."""
    import sandlock

    if sandlock.landlock_abi_version() < sandlock.min_landlock_abi():
        sys.exit("this kernel's Landlock is too old, or is turned off")
    rules = json.loads(rules_json)
    sandbox = sandlock.Sandbox(
        fs_readable=rules["read"],
        fs_writable=rules["write"],
        net_allow=[f"tcp://127.0.0.1:{rules['port']}"],
        cwd=rules["cwd"],
        env=_variables(rules["port"], rules["temporary"]),
    )
    # sandlock gives the command a process group of its own, which the gateway's signals do not reach. The guard ends
    # that group once its stdin closes. The system closes it when this process ends, even by `kill -9`.
    guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, text=True, start_new_session=True)
    with guard:
        child = sandbox.popen(command)
        print(child.pid, file=guard.stdin, flush=True)
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # Its id stays taken until the guard has used it.
    sys.exit(child.wait().exit_code)


if __name__ == "__main__":
    if sys.argv[1] == "bubblewrap":
        _inside_bubblewrap(sys.argv[2:])
    else:
        _with_landlock(sys.argv[2], sys.argv[3:])
