"""`RunOptions`: how to run one request."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from hal.config.context import checked_by_plugins
from hal.config.options import FrozenDict, Label, Options, Seconds


class RunOptions(Options):
    """How to run one request. Immutable, and validated when built."""

    timeout: Seconds | None = None
    """Seconds allowed for this run, in place of the Context's."""

    tag: Label | None = None
    """What logs, dumps and traces call this run."""

    options: Mapping[str, Mapping[str, Any]] = FrozenDict()
    """Each backend's own run settings, by backend name."""

    @field_validator("options")
    @classmethod
    def _checked(cls, options: Mapping[str, Mapping[str, Any]]) -> FrozenDict:
        return checked_by_plugins(options, "run_options")
