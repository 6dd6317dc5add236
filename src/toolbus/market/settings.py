"""The keys of the configuration that concern the market."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MarketKeys:
    pass
