"""Signing in to upstream servers."""

from toolbus.app.part import Part


class Logins(Part):
    pass
