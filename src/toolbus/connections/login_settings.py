"""How we sign in to an upstream server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoginSettings:
    per_caller: bool = False
    """Whether each caller signs in for themselves."""
