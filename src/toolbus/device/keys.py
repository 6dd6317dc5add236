"""Keys by name, and their codes in HarmonyOS's `KeyCode`."""

from string import ascii_lowercase, digits

from toolbus.device.bridge import DeviceError

POWER = 18
_NAMED = {
    "home": 1,
    "back": 2,
    "play_pause": 10,
    "next": 12,
    "previous": 13,
    "volume_up": 16,
    "volume_down": 17,
    "power": POWER,
    "up": 2012,
    "down": 2013,
    "left": 2014,
    "right": 2015,
    "alt": 2045,
    "shift": 2047,
    "tab": 2049,
    "space": 2050,
    "enter": 2054,
    "backspace": 2055,
    "menu": 2067,
    "page_up": 2068,
    "page_down": 2069,
    "escape": 2070,
    "delete": 2071,
    "ctrl": 2072,
    "meta": 2076,
}
_CHARACTERS = {
    key: code for keys, first in ((digits, 2000), (ascii_lowercase, 2017)) for code, key in enumerate(keys, first)
}


def key_code(key: str | int) -> int:
    code = key if isinstance(key, int) else (_NAMED | _CHARACTERS).get(key.lower(), 0)
    if not 0 < code < 10_000:
        raise DeviceError(f"{key!r:.50} is not a key.", f"Use a letter, a digit, a key code, or {', '.join(_NAMED)}.")
    return code
