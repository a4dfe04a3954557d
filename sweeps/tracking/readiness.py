"""Find out before a sweep what would keep its results out of MLflow."""

import contextlib
import os
from collections.abc import Iterator
from urllib.parse import urlsplit

import mlflow.artifacts
from mlflow.exceptions import MlflowException
from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

from sweeps.errors import InputError
from sweeps.folder import SweepFolder, facts_in
from sweeps.system.credentials import public_uri
from sweeps.tracking import connection, store

# A server that is slower than this is not waited for. The sweep starts, and is published when the server is back.
PROBE_SECONDS = 2.0
# What to install, for a module that is missing and for an address that MLflow does not know by itself.
PACKAGES = {
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-identity",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
}
PLUGINS = {"azureml": "azureml-mlflow", "arn": "sagemaker-mlflow"}
OR_LOCALLY = f"or unset {store.VARIABLE} to keep the results in this folder."


def check(folder: SweepFolder) -> None:
    """Raise an InputError for what waiting does not cure. The experiment is created, since it places the artifacts."""
    client = connection.connect(probe_seconds=PROBE_SECONDS)
    try:
        name = facts_in(folder).config["mlflow"].get("experiment")
        experiment = client.get_experiment(connection.experiment_id(client, name))
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        raise InputError(f"MLflow refuses the experiment. {error.message} {connection.OTHER_EXPERIMENT}") from None
    if experiment.lifecycle_stage != "active":
        raise InputError(f"MLflow's experiment {experiment.name!r} is deleted. {connection.OTHER_EXPERIMENT}")
    # Hosted services give out the place of artifacts only for a run, and bring their own client.
    if urlsplit(experiment.artifact_location).scheme not in ("", "file", "dbfs", *PLUGINS):
        place = f"{experiment.artifact_location.rstrip('/')}/{store.ARTIFACTS}"  # an empty folder is quick to list
        mlflow.artifacts.list_artifacts(place)


@contextlib.contextmanager
def naming_missing_packages() -> Iterator[None]:
    """MLflow imports a store's client only when it is first used."""
    uri = public_uri(os.environ[store.VARIABLE])
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        raise InputError(
            f"MLflow at {uri} keeps its runs or their files in a store that needs a package which is missing here "
            f"({error}). Run `pip install {PACKAGES.get(module, module)}`, {OR_LOCALLY}"
        ) from None
    except UnsupportedModelRegistryStoreURIException:
        plugin = PLUGINS.get(urlsplit(uri).scheme)
        way_out = f"Run `pip install {plugin}`" if plugin else "Correct it, or install the plugin for it"
        raise InputError(f"MLflow does not know an address such as {uri}. {way_out}, {OR_LOCALLY}") from None
