"""Small, real workloads that need no download. `stability sweep NAME` runs the `build` of one."""

import pkgutil


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
