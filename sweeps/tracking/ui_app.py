"""MLflow's own web app, set to open on training runs.

MLflow starts a new browser in its view for generative AI, with a panel that pushes the run's description off the
screen. An address can choose the view only until the first click, so the choice is put where MLflow remembers it.
"""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

NAME = "stability-sweep"
PREFERENCES = {"mlflow.workflowType_v1": "machine_learning", "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True}
# What the user has chosen in this browser stays.
SCRIPT = "".join(f"localStorage[{name!r}] ??= {json.dumps(value)!r};" for name, value in PREFERENCES.items())


def announce(folder: Path) -> None:
    """Let `mlflow server --app-name` find the app, with this folder on Python's path."""
    (record := folder / "stability_sweep_ui-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: stability-sweep-ui\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[mlflow.app]\n{NAME} = {__name__}:create_app\n")


def create_app() -> Any:
    from mlflow.server import app

    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: page.replace("<head>", f"<head><script>{SCRIPT}</script>", 1)
    # MLflow 2 serves the Flask app itself, and today's wraps it.
    wrapped = "mlflow.server.fastapi_app"
    return importlib.import_module(wrapped).app if importlib.util.find_spec(wrapped) else app
