"""Every use of Ray's private modules. Ray has no public API for any of these.

``tests/test_ray_internals.py`` fails when a release of Ray changes one of them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray import JobID, PlacementGroupID, get_runtime_context
from ray._common.utils import get_default_ray_temp_dir
from ray._private import ray_constants, utils
from ray._private.state import state
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.core.generated import gcs_pb2
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.util.placement_group import PlacementGroup

from cm2ray.runtime.environment import override_attribute
from cm2ray.runtime.process_exit import skip_finalization_at_exit

__all__ = ["ExecutionCallback", "get_default_ray_temp_dir"]

# Tune reserves a fraction of this resource to run a trial's driver on the head node.
HEAD_NODE_RESOURCE = "node:__internal_head__"


@contextmanager
def use_loopback_address() -> Iterator[None]:
    """Ray reads ``RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER`` into this constant when it is imported."""
    with override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def disable_signal_handlers() -> Iterator[None]:
    """Keep ``ray.init`` from installing SIGTERM handlers.

    They kill the node under a connected driver, which then aborts without any cleanup.
    """
    with (
        override_attribute(utils, "set_sigterm_handler", lambda handler: None),
        override_attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def reset_token_cache() -> None:
    """Make Ray read ``RAY_AUTH_TOKEN`` again."""
    AuthenticationTokenLoader.instance().reset_cache()


def get_autoscaler_limits() -> dict[str, int] | None:
    """The most of each resource that the autoscaler may provide, if it publishes that."""
    return state.get_max_resources_from_cluster_config()


def _list_placement_groups(group_state: str) -> list[tuple[str, Counter[str]]]:
    """The job ID and the total resources of each placement group in ``group_state``."""
    groups = []
    for group_id, group in state.placement_group_table().items():
        if group["state"] == group_state:
            resources: Counter[str] = Counter()
            for bundle in group["bundles"].values():
                resources.update(bundle)
            # A placement group's ID ends in the ID of the job that created it.
            groups.append((group_id[-2 * JobID.size() :], resources))
    return groups


def _list_other_reservations() -> list[tuple[str, Counter[str]]]:
    own_job_id = get_runtime_context().get_job_id()
    return [
        (job_id, resources)
        for job_id, resources in _list_placement_groups("CREATED")
        if job_id != own_job_id and (resources["CPU"] or resources["GPU"])
    ]


def get_pending_reservation() -> Counter[str] | None:
    """The resources of a placement group of this job that Ray cannot schedule yet."""
    own_job_id = get_runtime_context().get_job_id()
    pending = _list_placement_groups("PENDING")
    return next((resources for job_id, resources in pending if job_id == own_job_id), None)


def get_reserved_by_other_jobs() -> Counter[str]:
    return sum((resources for _, resources in _list_other_reservations()), Counter())


def list_other_reserving_jobs() -> list[str]:
    """The other jobs that have reserved CPUs or GPUs, by their submission IDs if they have one."""
    job_ids = {job_id for job_id, _ in _list_other_reservations()}
    accessor = state._connect_and_get_accessor()
    jobs = map(gcs_pb2.JobTableData.FromString, accessor.get_job_table())
    return sorted(
        job.config.metadata.get("job_submission_id", job.job_id.hex())
        for job in jobs
        if job.job_id.hex() in job_ids
    )


def list_placement_groups_of(actor: Any) -> list[PlacementGroup]:
    """Those that ``actor`` created. They outlive it, until its job ends."""
    table = state._connect_and_get_accessor().get_placement_group_table()
    groups = map(gcs_pb2.PlacementGroupTableData.FromString, table)
    return [
        PlacementGroup(PlacementGroupID(group.placement_group_id))
        for group in groups
        if group.creator_actor_id == actor._actor_id.binary()
    ]


def is_scheduling_failure(error: BaseException) -> bool:
    """Whether Ray Train's controller failed for lack of resources for its workers."""
    from ray.train.v2._internal.exceptions import (
        InsufficientClusterResourcesError,
        WorkerGroupStartupTimeoutError,
    )

    return isinstance(error, InsufficientClusterResourcesError | WorkerGroupStartupTimeoutError)


def create_controller_callback(on_start: Callable[[], None]) -> Any:
    """Makes Ray Train's controller call ``skip_finalization_at_exit`` and ``on_start``."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class StartCallback(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            skip_finalization_at_exit()
            on_start()

    return StartCallback()


def create_range_datasource(row_count: int, column_name: str) -> Any:
    """The source of ``ray.data.range``, which itself cannot ask for less than one CPU."""
    from ray.data._internal.datasource.range_datasource import RangeDatasource

    return RangeDatasource(row_count, column_name=column_name)


def create_torch_backend(join_process_group: Callable[[Any], None]) -> type:
    """Ray Train's torch backend, with its rendezvous replaced. This imports torch."""
    from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend

    def start_worker(config: Any) -> None:
        _set_torch_distributed_env_vars()
        join_process_group(config)

    class CustomRendezvousBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(start_worker, backend_config)

    return CustomRendezvousBackend


def get_serve_http_options() -> Any:
    """The ``HTTPOptions`` of the cluster's Serve instance, or ``None`` if it has none."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return client.http_config if client else None


def bind_replica_to_node_address() -> None:
    """Make this Serve replica's internal gRPC server listen only on its node's address.

    Ray binds it to all interfaces, directly after the deployment's constructor.
    """
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    def add_node_port(server: Any, address: str) -> int:
        return add_port_to_grpc_server(server, build_address(get_node_ip_address(), 0))

    replica.add_port_to_grpc_server = add_node_port
