"""The keys of the configuration that concern logs, traces and metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TelemetrySettings:
    pass
