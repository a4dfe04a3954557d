"""Small, real workloads that need no download. `stability sweep NAME` runs the `build` of one."""

import pkgutil
from pathlib import Path


def names() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_") and not module.ispkg)


def late_scripts() -> dict[str, Path]:
    """The scripts that break late in their run, for `stability watch NAME`."""
    return {file.stem: file for file in sorted(Path(__file__).with_name("late").glob("[!_]*.py"))}
