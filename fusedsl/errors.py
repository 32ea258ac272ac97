"""The one exception that users catch, and the value that stands for a declined request."""

from dataclasses import dataclass


class FusionError(Exception):
    """A program, option or schedule that fusedsl cannot take. The message names the cause."""


@dataclass(frozen=True)
class Refusal:
    """Why a transformation or a scheduler declined. It is an answer, not a fault."""

    reason: str

    def __bool__(self) -> bool:
        return False
