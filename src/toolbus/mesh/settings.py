"""The keys of the configuration that join a node to others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MeshSettings:
    pass
