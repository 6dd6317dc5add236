"""Devices reached through hdc: `link` carries a command, `shell` finds out whether it ran, `replies` reads it."""
