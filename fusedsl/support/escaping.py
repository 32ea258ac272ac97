"""Text that a user chose, such as a name or a path, made safe to show."""

LONGEST = 1000  # characters; Graphviz refuses a string of 16 KiB


def escape(text: str) -> str:
    """Return `text` on one line, with Python's escapes for all unprintable characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """Return `text` escaped, and cut short if it is very long."""
    return escape(text if len(text) <= LONGEST else f"{text[:LONGEST]}...")
