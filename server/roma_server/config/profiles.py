"""Profiles: named changes to the settings and prompts, shipped or from `[profiles.NAME]`."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from roma_engine import RomaError
from roma_engine.errors import unknown
from roma_engine.roles.sections import shipped_prompts
from roma_server.config.settings import Profile, Settings, Shape, home, merge, read_text

SHIPPED = Path(__file__).with_name("shipped_profiles")


@cache
def shipped() -> dict[str, Profile]:
    profiles = {}
    for path in sorted(SHIPPED.glob("*/profile.toml")):
        values = tomllib.loads(path.read_text("utf-8"))
        profiles[path.parent.name] = Profile(**values, prompts=path.parent)
    return profiles


def descriptions(settings: Settings) -> dict[str, str]:
    """Every profile's description, by name."""
    found = {name: profile.description for name, profile in shipped().items()}
    for name, own in settings.profiles.items():
        found[name] = own.description or found.get(name, "")
    return found


def apply(settings: Settings, name: str | None) -> Shape:
    """The settings under a profile. A shipped one adds to the operator's toolkits, and can only lower limits."""
    if name and name not in descriptions(settings):
        raise RomaError(unknown("profile", name, descriptions(settings)))
    values = _written(settings)
    if name in shipped():
        profile = shipped()[name]
        values |= _written(profile)
        toolkits = [*settings.toolkits, *values.get("toolkits", ())]
        values["toolkits"] = list(dict.fromkeys(toolkits))
        limits = settings.limits.lowered(**profile.limits.model_dump(exclude_unset=True))
        values["limits"] = dict(limits)
    if name in settings.profiles:
        values = merge(values, _written(settings.profiles[name]))
    return Shape.model_validate(values)


def prompts(settings: Settings, name: str | None) -> dict[str, str]:
    """The prompts that a profile changes. `NAME.md` replaces a prompt, and `NAME.more.md` adds to it."""
    changed: dict[str, str] = {}
    for path in _prompt_files(settings, name or ""):
        prompt = path.stem.removesuffix(".more")
        if prompt not in shipped_prompts():
            raise RomaError(f"{path}: {unknown('prompt', prompt, shipped_prompts())}")
        text = read_text(path)
        if path.stem.endswith(".more"):
            before = changed.get(prompt, shipped_prompts()[prompt])
            text = f"{before}\n\n{text}"
        changed[prompt] = text.strip()
    return changed


def _prompt_files(settings: Settings, name: str) -> list[Path]:
    """Those of the shipped profile with this name, then those of the operator's."""
    files = []
    for profile in (shipped().get(name), settings.profiles.get(name)):
        if not profile or not profile.prompts:
            continue
        folder = home() / profile.prompts.expanduser()
        if not folder.is_dir():
            raise RomaError(f"The prompts folder of the profile {name!r}, {folder}, does not exist.")
        files += sorted(folder.glob("*.md"))
    return files


def _written(shape: Shape) -> dict[str, Any]:
    """Of the settings that a profile may change, those that were not left at their default."""
    return shape.model_dump(include=set(Shape.model_fields), exclude_unset=True)
