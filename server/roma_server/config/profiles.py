"""Profiles: named changes to the settings and prompts, shipped or from `[profiles.NAME]`."""

import tomllib
from functools import cache
from pathlib import Path

from roma_engine import RomaError
from roma_engine.errors import unknown
from roma_engine.roles.sections import shipped_prompts
from roma_server.config.settings import Profile, Settings, Shape, home, merge, read_text

SHIPPED = Path(__file__).with_name("shipped_profiles")


@cache
def shipped() -> dict[str, Profile]:
    return {
        path.parent.name: Profile(**tomllib.loads(path.read_text("utf-8")), prompts=path.parent)
        for path in sorted(SHIPPED.glob("*/profile.toml"))
    }


def descriptions(settings: Settings) -> dict[str, str]:
    found = {name: profile.description for name, profile in shipped().items()}
    return found | {name: own.description or found.get(name, "") for name, own in settings.profiles.items()}


def apply(settings: Settings, name: str | None) -> Shape:
    """The settings under a profile. A shipped one adds to the operator's toolkits, and can only lower limits."""
    if name and name not in descriptions(settings):
        raise RomaError(unknown("profile", name, descriptions(settings)))
    values = settings.model_dump(include=set(Shape.model_fields), exclude_unset=True)
    if profile := shipped().get(name or ""):
        values |= profile.model_dump(include=set(Shape.model_fields), exclude_unset=True)
        values["toolkits"] = list(dict.fromkeys([*settings.toolkits, *values.get("toolkits", ())]))
        values["limits"] = dict(settings.limits.lowered(**profile.limits.model_dump(exclude_unset=True)))
    if own := settings.profiles.get(name or ""):
        values = merge(values, own.model_dump(include=set(Shape.model_fields), exclude_unset=True))
    return Shape.model_validate(values)


def prompts(settings: Settings, name: str | None) -> dict[str, str]:
    """The prompts that a profile changes. `NAME.md` replaces a prompt, and `NAME.more.md` adds to it."""
    changed: dict[str, str] = {}
    for profile in (shipped().get(name or ""), settings.profiles.get(name or "")):
        if not (profile and profile.prompts):
            continue
        if not (folder := home() / profile.prompts.expanduser()).is_dir():
            raise RomaError(f"The prompts folder of the profile {name!r}, {folder}, does not exist.")
        for path in sorted(folder.glob("*.md")):
            prompt = path.stem.removesuffix(".more")
            if prompt not in shipped_prompts():
                raise RomaError(f"{path}: {unknown('prompt', prompt, shipped_prompts())}")
            before = "" if prompt == path.stem else changed.get(prompt, shipped_prompts()[prompt])
            changed[prompt] = f"{before}\n\n{read_text(path)}".strip()
    return changed
