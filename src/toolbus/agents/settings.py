"""The keys of the configuration that concern agents."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AgentKeys:
    pass
