# type: ignore
"""Makes a project's own Python import the project's code from the working copy, wherever it is installed.

A command that is run in a copy has this folder on its PYTHONPATH. Any Python 3 may run this file.
"""

import glob
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import sys

_ORIGINAL = os.environ.get("IN_ROMA_COPY_OF", "") + os.sep
_COPY = os.environ.get("IN_ROMA_COPY_AT", "") + os.sep
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NAME = re.compile(r"""(?:^|\()\s*name\s*=\s*["']?([\w.-]+)""", re.MULTILINE)
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


def _in_copy(path):
    """The path's twin in the copy. What the copy only links to, such as a virtual environment, stays where it is."""
    real = os.path.realpath(path) + os.sep
    if not real.startswith(_ORIGINAL) or real.startswith(_COPY):
        return path
    twin = os.path.normpath(_COPY + real[len(_ORIGINAL) :])
    return path if os.path.realpath(twin).startswith(_ORIGINAL) and not _COPY.startswith(_ORIGINAL) else twin


def _own_module(origin):
    """The copy's file for a top-level module that is installed as a plain copy, or from another checkout."""
    folder, name = os.path.split(origin)
    if name == "__init__.py":
        folder, package = os.path.split(folder)
        name = os.path.join(package, name)
    if origin.startswith(_COPY) and os.path.realpath(origin).startswith(_COPY):
        return origin
    for layout in ("src", "lib", ""):
        twin = os.path.join(_COPY, layout, name)
        if os.path.isfile(twin) and (_is_checkout(folder, layout) or _is_installed_from_the_tree(folder, name)):
            return twin
    return origin


def _is_checkout(folder, layout):
    top = os.path.dirname(folder) if layout else folder
    if os.path.join(top, layout, "") != os.path.join(folder, ""):
        return False
    name = _project_name(_COPY)
    return bool(name) and _project_name(top) == name


def _project_name(top):
    for name in _PROJECT_FILES:
        found = _NAME.search(_text_of(os.path.join(top, name)))
        if found:
            return found.group(1)
    return ""


def _is_installed_from_the_tree(folder, name):
    """An installer notes the folder that a package came from."""
    if os.path.basename(folder) not in _INSTALL_FOLDERS:
        return False
    for note in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
        is_ours = pathlib.Path(_ORIGINAL).as_uri() + '"' in _text_of(note)
        files = _text_of(os.path.join(os.path.dirname(note), "RECORD")).splitlines()
        if is_ours and any(line.startswith(name.replace(os.sep, "/") + ",") for line in files):
            return True
    return False


def _text_of(path):
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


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
        if twin == spec.origin and "." not in spec.name:
            twin = _own_module(spec.origin)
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
