"""The Ray Serve application: its replicas, their resources and their metrics actor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from pydantic import TypeAdapter
from ray import serve
from ray.serve.config import BackpressureConfig, DeploymentActorConfig

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.serve.access import read_token_digest
from cm2ray.serve.metrics import Metrics
from cm2ray.serve.remote_metrics import METRICS_ACTOR_NAME
from cm2ray.serve.replica import Replica
from cm2ray.serve.settings import RETRY_AFTER_SECONDS, TOKEN_VARIABLE, ServeSettings
from cm2ray.serve.sizing import size_for_shared_cluster

# Serve gives a replica this many requests beyond `max_requests`. So an overloaded replica still
# answers /health, and it rejects uploads itself, in JSON and with a count in the metrics.
_SPARE_REQUEST_COUNT = 64
# The proxy holds this many requests while no replica accepts them, and rejects further ones.
_MAX_QUEUED_REQUESTS = 64
_HEALTH_CHECK_SECONDS = 2
_SHUTDOWN_POLL_SECONDS = 0.2
_REPLICA_VARIABLES = {
    # The decoding threads are already parallel.
    "OPENCV_FOR_THREADS_NUM": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Our handlers never block, so a second event loop would only add thread switches.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_LOG_TO_STDERR": "1",
}


def build_application(arguments: Mapping[str, Any]) -> serve.Application:
    """The ``import_path`` of a Serve config, whose ``args`` are the fields of ``ServeSettings``.

    That config chooses the proxy's address, so a token is always required.
    """
    settings = TypeAdapter(ServeSettings).validate_python(arguments)
    token_digest = read_token_digest()
    if token_digest is None:
        raise UserError(f"Set {TOKEN_VARIABLE} in the environment of each Ray node")
    settings = replace(settings, model=storage.resolve_uri(settings.model))
    settings = size_for_shared_cluster(settings, ray.cluster_resources())
    return bind_application(settings, token_digest)


def bind_application(settings: ServeSettings, token_digest: bytes | None) -> serve.Application:
    """``settings`` come from a function of ``sizing``."""
    metrics_actor = DeploymentActorConfig(
        name=METRICS_ACTOR_NAME, actor_class=ray.remote(Metrics), actor_options={"num_cpus": 0}
    )
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="model",
        num_replicas=settings.replicas,
        ray_actor_options={
            "num_cpus": settings.threads,
            "num_gpus": int(settings.device == "gpu"),
            "runtime_env": _build_runtime_env(settings),
        },
        max_ongoing_requests=settings.max_requests + _SPARE_REQUEST_COUNT,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        backpressure_config=BackpressureConfig(retry_after_s=RETRY_AFTER_SECONDS),
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=_SHUTDOWN_POLL_SECONDS,
        # This limits only the first start. Serve keeps trying to replace a replica that died.
        max_constructor_retry_count=1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        deployment_actors=[metrics_actor],
    )
    return deployment.bind(settings, token_digest)


def _build_runtime_env(settings: ServeSettings) -> dict[str, Any]:
    """Serve does not merge the job's runtime environment into that of a deployment."""
    job_env = dict(ray.get_runtime_context().runtime_env)
    variables = job_env.get("env_vars", {}) | _REPLICA_VARIABLES
    variables["OMP_NUM_THREADS"] = str(settings.threads)
    return job_env | {"env_vars": variables}
