# type: ignore
"""Makes a project's own Python import from the working copy what an editable install points to in the user's tree.

A command that is run in a copy has this folder on its PYTHONPATH. Any Python 3 may run this file.
"""

import importlib.machinery
import importlib.util
import os
import sys

_ORIGINAL = os.environ.get("IN_ROMA_COPY_OF", "") + os.sep
_COPY = os.environ.get("IN_ROMA_COPY_AT", "") + os.sep


def _in_copy(path):
    """The path's twin in the copy. What the copy only links to, such as a virtual environment, stays where it is."""
    real = os.path.realpath(path) + os.sep
    if not real.startswith(_ORIGINAL) or real.startswith(_COPY):
        return path
    twin = os.path.normpath(_COPY + real[len(_ORIGINAL) :])
    return path if os.path.realpath(twin).startswith(_ORIGINAL) and not _COPY.startswith(_ORIGINAL) else twin


class _Redirect:
    """Some editable installs add a finder with a table of paths, and nothing to sys.path."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        for finder in sys.meta_path:
            if finder is not cls and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return cls._redirected(spec)
        return None

    @staticmethod
    def _redirected(spec):
        if not spec.has_location:
            folders = list(spec.submodule_search_locations or ())
            if any(_in_copy(folder) != folder for folder in folders if os.path.isabs(folder)):
                spec.submodule_search_locations = [_in_copy(folder) for folder in folders]
            return spec
        twin = _in_copy(spec.origin)
        if twin == spec.origin:
            return spec
        if not os.path.exists(twin):
            raise ModuleNotFoundError("No module named " + repr(spec.name), name=spec.name)
        return importlib.util.spec_from_file_location(spec.name, twin)


def _run_the_hidden_sitecustomize():
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.sep != _ORIGINAL:
    sys.path[:] = [_in_copy(entry) if os.path.isabs(entry) else entry for entry in sys.path]
    sys.meta_path.insert(0, _Redirect)
_run_the_hidden_sitecustomize()
