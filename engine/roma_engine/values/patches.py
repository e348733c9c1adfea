"""Changes to a repository, as the journal keeps them. The contents themselves are in the run's own object store."""

from pydantic import BaseModel, Field

APPLY_PATH = "repository/apply"
"""The root's step that applies the patch. Its approval is below it."""
NOT_APPLIED = "not_applied"
"""The code of the gap, if the user's tree could not take the patch."""

Version = str
"""A file's mode and content, as git writes them: `100644 OBJECT_ID`."""
ABSENT: Version = ""
View = dict[str, Version]
"""A whole tree, as the paths in which it differs from the run's snapshot. So it costs nothing to make one."""


class Snapshot(BaseModel):
    """The user's tree as it stood when a run was created."""

    folder: str
    prefix: str = Field(default="", description="Where the folder is in its repository, such as `web/`.")
    commit: str = Field(description="In the run's own object store.")
    check: str | None = None
    summary: str = Field(default="", description="What the tree holds, in a few lines.")


class Change(BaseModel):
    before: Version = ABSENT
    after: Version = ABSENT


class Edit(BaseModel):
    """What one tool call changed."""

    number: int = Field(description="Its place among its leaf's edits.")
    files: View


class CheckOutcome(BaseModel):
    passed: bool
    ending: str = Field(description="Such as: exited with status 1.")
    output: str = ""
