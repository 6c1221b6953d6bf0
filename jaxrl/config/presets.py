"""The configs that ship with jaxrl."""

from pathlib import Path

from jaxrl.support.errors import InputError, did_you_mean


def _folder() -> Path:
    here = Path(__file__).resolve().parent
    in_wheel = here / "bundled"
    return in_wheel if in_wheel.is_dir() else here.parents[1] / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.yaml"))


def preset_path(name: str) -> Path:
    names = preset_names()
    if name not in names:
        hint = did_you_mean(name, names)
        raise InputError(f"There is no preset {name!r}. {hint} `jaxrl presets` lists them.")
    return _folder() / f"{name}.yaml"


def preset_summary(name: str) -> str:
    """The comment on the preset's first line."""
    first_line = preset_path(name).read_text(encoding="utf-8").partition("\n")[0]
    return first_line.lstrip("# ").strip() if first_line.startswith("#") else ""
