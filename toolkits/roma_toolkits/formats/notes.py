"""Notes tell the model what is doubtful about a result. Each is a line of its own that starts with NOTE."""

NOTE = "Note: "


def note_line(note: str) -> str:
    return f"{NOTE}{note}."
