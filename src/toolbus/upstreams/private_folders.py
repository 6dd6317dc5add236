"""The folders of one user's instance of a server, and the variables that make a child use them."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from toolbus.client.process_group import environment


def private_folder(users: Path, user: str, server: str) -> Path:
    """Make and return the folder of this `Caller.user` for this server. It has `home` and `data` in it."""
    folder = users / _file_name(user) / _file_name(server)
    for each in (folder.parent, folder, folder / "home", folder / "data"):
        each.mkdir(mode=0o700, exist_ok=True)
    return folder


def _file_name(name: str) -> str:
    """The first part is for people to read. The digest keeps apart names that differ only in case or punctuation."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", name.partition("\n")[0])[:32]
    digest = hashlib.sha256(name.encode()).hexdigest()[:24]
    return f"{readable}-{digest}".lstrip("-")


def home_variables(home: Path) -> dict[str, Path]:
    return {
        "HOME": home,
        "XDG_CONFIG_HOME": home / ".config",
        "XDG_CACHE_HOME": home / ".cache",
        "XDG_DATA_HOME": home / ".local/share",
        "XDG_STATE_HOME": home / ".local/state",
    }


def private_environment(folder: Path, temporary: Path, own: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a named user's child. The server's `own` variables override them."""
    home = folder / "home"
    private = home_variables(home)
    private["PLAYWRIGHT_MCP_OUTPUT_DIR"] = folder / "data"  # By default it saves pages in the working folder.
    private |= dict.fromkeys(("TMPDIR", "TMP", "TEMP", "XDG_RUNTIME_DIR"), temporary)
    if os.name == "nt":
        private |= {"USERPROFILE": home, "APPDATA": home / "AppData/Roaming", "LOCALAPPDATA": home / "AppData/Local"}
    given = {name.upper() for name in environment(own)}  # npm reads its variables in either case.
    shared = {name: os.environ.get(name, path) for name, path in _shared_paths().items() if name not in given}
    return {name: str(path) for name, path in (shared | private).items()} | dict(own)


def _shared_paths() -> dict[str, Path]:
    """Where the real home has downloads, installed programs, and the settings that say where to download from."""
    from platformdirs import user_cache_path

    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    downloads = {
        "NPM_CONFIG_CACHE": home / ".npm",
        "UV_CACHE_DIR": cache / "uv",
        "UV_PYTHON_INSTALL_DIR": data / "uv/python",
        "PIP_CACHE_DIR": cache / "pip",
        "PLAYWRIGHT_BROWSERS_PATH": user_cache_path() / "ms-playwright",
        "PUPPETEER_CACHE_DIR": home / ".cache/puppeteer",
    }
    if_present = {
        "NPM_CONFIG_USERCONFIG": home / ".npmrc",
        "UV_CONFIG_FILE": config / "uv/uv.toml",
        "UV_TOOL_DIR": data / "uv/tools",
        "PIP_CONFIG_FILE": config / "pip/pip.conf",
        "PYTHONUSERBASE": home / ".local",
        "BUN_INSTALL_CACHE_DIR": home / ".bun/install/cache",
        "DOCKER_CONFIG": home / ".docker",
        "ASDF_DATA_DIR": home / ".asdf",
        "MISE_DATA_DIR": data / "mise",
        "MISE_CONFIG_DIR": config / "mise",
        "VOLTA_HOME": home / ".volta",
    }
    return downloads | {name: path for name, path in if_present.items() if path.exists()}
