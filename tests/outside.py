"""Outside programs that interop tests need. `.ci/run` installs them under .cache/ and puts them on PATH."""

import os
import shutil

import pytest


def program(name):
    """The program's path. If it is missing, the test is skipped on a laptop and fails in CI."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed; .ci/run should install it")
    pytest.skip(f"{name} is not installed")
