"""The driver of ``cm2ray serve``, which deploys the application and removes it on exit."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from cm2ray import storage
from cm2ray.errors import ResourceUnavailableError, UserError
from cm2ray.model.serialization import read_inference_metadata
from cm2ray.runtime.cluster import connect_to_cluster, has_cluster
from cm2ray.runtime.environment import override_environment
from cm2ray.serve.access import read_token_digest
from cm2ray.serve.address import find_bind_error, is_loopback
from cm2ray.serve.deployment import bind_application
from cm2ray.serve.proxy import ensure_proxy
from cm2ray.serve.settings import TOKEN_VARIABLE, ServeSettings
from cm2ray.serve.sizing import size_for_machine, size_for_shared_cluster

APPLICATION_NAME = "cm2ray"

_STATUS_POLL_SECONDS = 2
_EMBEDDED_VARIABLES = {
    # These modes open further ports, some of them on all interfaces.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
    # The proxy and the controller share the machine's cores with the replicas.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    # The driver reports the controller's errors, without their tracebacks.
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # Serve's controller calls a function that Ray has deprecated.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


def run_server(
    settings: ServeSettings, host: str, port: int, print_line: Callable[[str], None]
) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    token_digest = read_token_digest()
    if token_digest is None and not is_loopback(host):
        raise UserError(
            f"--host {host} is not a loopback address, so it needs a token. "
            f"Set the environment variable {TOKEN_VARIABLE}"
        )
    settings = replace(settings, model=storage.resolve_uri(settings.model))
    sensors = read_inference_metadata(settings.model).modalities
    is_embedded = not has_cluster()
    if is_embedded and (message := find_bind_error(host, port)):
        raise UserError(message)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    with override_environment(_EMBEDDED_VARIABLES if is_embedded else {}), connect_to_cluster():
        choose_sizes = size_for_machine if is_embedded else size_for_shared_cluster
        settings = choose_sizes(settings, ray.cluster_resources())
        url = ensure_proxy(host, port)
        print_line(
            f"Starting {settings.replicas} {settings.device.upper()} replica(s) "
            f"with {settings.threads} thread(s) each"
        )
        with _deploy_application(bind_application(settings, token_digest)):
            location = url if is_embedded else f"{url} of the head node"
            print_line(f"Serving {', '.join(sensors)} on {location}")
            _report_status_changes(print_line)


@contextmanager
def _deploy_application(application: serve.Application) -> Iterator[None]:
    # Serve would replace an application of the same name.
    if APPLICATION_NAME in serve.status().applications:
        raise UserError(
            f"This cluster already has the Serve application {APPLICATION_NAME!r}. Stop its "
            f"command, or remove it with ray.serve.delete({APPLICATION_NAME!r})"
        )
    try:
        try:
            serve.run(application, name=APPLICATION_NAME)
        except (RuntimeError, RayServeException) as error:
            raise UserError(f"The server did not start: {_describe_cause(error)}") from None
        yield
    finally:
        serve.delete(APPLICATION_NAME)


def _describe_cause(error: Exception) -> str:
    """Serve passes on a replica's error only as the text of its traceback."""
    text = str(error)
    if application := serve.status().applications.get(APPLICATION_NAME):
        messages = [deployment.message for deployment in application.deployments.values()]
        text = "\n".join([text, *messages])
    last_line = text.strip().splitlines()[-1]
    type_name, _, message = last_line.partition(": ")
    return message if type_name.startswith(("cm2ray.", "ray.")) else last_line


def _report_status_changes(print_line: Callable[[str], None]) -> None:
    previous_status = "RUNNING"
    while application := serve.status().applications.get(APPLICATION_NAME):
        status = application.status.value
        if status != previous_status:
            print_line(f"The application is {status.lower()}")
        previous_status = status
        time.sleep(_STATUS_POLL_SECONDS)
    raise ResourceUnavailableError("The application was removed from the Ray cluster")
