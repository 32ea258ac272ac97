"""The environment variables that are either on or off. docs/trust.md says what each does."""

import os

CHECK = "FUSEDSL_CHECK"
DISABLE = "FUSEDSL_DISABLE"
DUMP = "FUSEDSL_DUMP"
PROVE = "FUSEDSL_PROVE"


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
