"""The keys of the configuration that say who may do what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PolicySettings:
    pass
