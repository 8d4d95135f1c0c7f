"""Each private name of Ray that cm2ray relies on. None of these tests starts Ray."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from support import ROOT

from cm2ray.runtime import ray_internals
from cm2ray.runtime.environment import override_environment

# Ray Data's default context sets options that Ray itself has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.data.context")


def list_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_importing_modules(is_selected):
    return [
        str(path.relative_to(ROOT))
        for path in sorted((ROOT / "cm2ray").rglob("*.py"))
        if any(map(is_selected, list_imported_names(path)))
    ]


def test_only_one_module_imports_private_ray_names():
    importers = list_importing_modules(lambda name: name.startswith("ray.") and "._" in name)
    assert importers == ["cm2ray/runtime/ray_internals.py"]


def test_no_source_module_imports_mock():
    assert list_importing_modules(lambda name: name.startswith("unittest")) == []


def test_loopback_override_selects_loopback_address():
    from ray._private import ray_constants, services

    # Without this check, a change in Ray would make the call below look for an external address.
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    previous_value = ray_constants.ENABLE_RAY_CLUSTER
    with ray_internals.use_loopback_address():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert previous_value == ray_constants.ENABLE_RAY_CLUSTER


def test_signal_handler_override_replaces_names_that_ray_reads():
    from ray._private import node, ray_constants, utils, worker

    for module in (worker, node):
        assert "ray._private.utils.set_sigterm_handler(" in inspect.getsource(module)
    # Only the compiled core worker reads this constant.
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()
    set_sigterm_handler = utils.set_sigterm_handler
    with ray_internals.disable_signal_handlers():
        assert utils.set_sigterm_handler is not set_sigterm_handler
        assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
    assert utils.set_sigterm_handler is set_sigterm_handler


def test_reset_token_cache_makes_ray_read_token_again():
    # Ray reads RAY_AUTH_MODE once, so the check needs its own process.
    code = """
import os
from cm2ray.runtime.ray_internals import AuthenticationTokenLoader, reset_token_cache

loader = AuthenticationTokenLoader.instance()
assert loader.get_raw_token() == "first"
os.environ["RAY_AUTH_TOKEN"] = "second"
assert loader.get_raw_token() == "first"
reset_token_cache()
assert loader.get_raw_token() == "second"
"""
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "first"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_session_directories_are_under_default_temporary_directory(tmp_path):
    from ray._private import node

    with override_environment({"RAY_TMPDIR": str(tmp_path)}):
        assert Path(ray_internals.get_default_ray_temp_dir()) == tmp_path / "ray"
    assert 'f"session_{date_str}_{os.getpid()}"' in inspect.getsource(node)


def test_autoscaler_limits_sum_node_groups(monkeypatch):
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    config = ClusterConfig()
    config.node_group_configs.add(name="workers", resources={"CPU": 4, "GPU": 2}, max_count=3)
    monkeypatch.setattr(ray_internals.state, "get_cluster_config", lambda: config)
    assert ray_internals.get_autoscaler_limits()["GPU"] == 6
    monkeypatch.setattr(ray_internals.state, "get_cluster_config", lambda: None)
    assert not ray_internals.get_autoscaler_limits()


def test_scheduling_failures_are_distinguished_from_other_errors():
    from ray.train.v2._internal import exceptions

    assert ray_internals.is_scheduling_failure(exceptions.WorkerGroupStartupTimeoutError(2))
    assert ray_internals.is_scheduling_failure(exceptions.InsufficientClusterResourcesError("GPU"))
    assert not ray_internals.is_scheduling_failure(exceptions.WorkerGroupStartupFailedError("node"))


def test_reservations_are_attributed_to_their_jobs(monkeypatch):
    from ray.core.generated import gcs_pb2

    own_job, other_job = ray.JobID.from_int(1), ray.JobID.from_int(2)

    def describe_group(job, state, cpu_count):
        group = {"state": state, "bundles": {0: {"CPU": cpu_count}, 1: {"CPU": cpu_count}}}
        return ray.PlacementGroupID.of(job).hex(), group

    groups = [describe_group(own_job, "PENDING", 1), describe_group(other_job, "CREATED", 2)]
    job = gcs_pb2.JobTableData(job_id=other_job.binary())
    job.config.metadata["job_submission_id"] = "raysubmit_b"
    accessor = SimpleNamespace(get_job_table=lambda: [job.SerializeToString()])
    context = SimpleNamespace(get_job_id=own_job.hex)
    monkeypatch.setattr(ray_internals.state, "placement_group_table", lambda: dict(groups))
    monkeypatch.setattr(ray_internals.state, "_connect_and_get_accessor", lambda: accessor)
    monkeypatch.setattr(ray_internals, "get_runtime_context", lambda: context)
    assert ray_internals.get_pending_reservation() == {"CPU": 2}
    assert ray_internals.get_reserved_by_other_jobs() == {"CPU": 4}
    assert ray_internals.list_other_reserving_jobs() == ["raysubmit_b"]


def test_controller_exit_callback_skips_native_exit_handlers():
    script = (
        "import ctypes, ray.train; from cm2ray.runtime import ray_internals; "
        "libc = ctypes.CDLL(None); libc.__cxa_atexit(libc.abort, None, None); "
        "[callback] = ray.train.RunConfig("
        "callbacks=[ray_internals.create_controller_callback(print)]).callbacks; "
        "callback.after_controller_start(None)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_range_datasource_yields_one_block_per_row():
    tasks = ray_internals.create_range_datasource(3, "id").get_read_tasks(3)
    assert [block["id"].to_pylist() for task in tasks for block in task()] == [[0], [1], [2]]


def test_executor_calls_custom_execution_callbacks():
    from ray.data._internal.execution import streaming_executor

    signature = inspect.signature(ray_internals.ExecutionCallback.on_execution_step)
    assert list(signature.parameters) == ["self", "executor"]
    assert ".on_execution_step(" in inspect.getsource(streaming_executor)
    context = ray.data.DataContext()
    context.custom_execution_callback_classes.append(ray_internals.ExecutionCallback)
    assert ray_internals.ExecutionCallback in context.execution_callback_classes


def test_head_node_resource_matches_ray():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME

    assert ray_internals.HEAD_NODE_RESOURCE == HEAD_NODE_RESOURCE_NAME


def test_torch_backend_sets_rank_variables_before_custom_rendezvous(monkeypatch):
    from ray.train import torch as ray_torch

    context = SimpleNamespace(
        get_local_rank=lambda: 0,
        get_local_world_size=lambda: 1,
        get_node_rank=lambda: 1,
        get_world_rank=lambda: 1,
        get_world_size=lambda: 2,
    )
    monkeypatch.setattr("ray.train.get_context", lambda: context)
    monkeypatch.setattr(ray_torch, "get_device", lambda: "cpu")
    calls = []

    def join_process_group(config):
        calls.append((config, os.environ["RANK"], os.environ["WORLD_SIZE"]))

    backend = ray_internals.create_torch_backend(join_process_group)()
    worker_group = SimpleNamespace(execute=lambda function, *arguments: function(*arguments))
    with override_environment({}):
        backend.on_start(worker_group, "config")
    assert calls == [("config", "1", "2")]


@pytest.mark.parametrize("method", ["on_start", "on_training_start", "on_shutdown"])
def test_torch_backend_hooks_take_worker_group_and_config(method):
    from ray.train.torch.config import _TorchBackend

    signature = inspect.signature(getattr(_TorchBackend, method))
    assert list(signature.parameters) == ["self", "worker_group", "backend_config"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.serve")
def test_replica_binding_replaces_function_that_serve_calls(monkeypatch):
    from ray.serve._private import replica

    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", None)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    ray_internals.bind_replica_to_node_address()
    addresses = []
    replica.add_port_to_grpc_server(SimpleNamespace(add_insecure_port=addresses.append), "[::]:0")
    assert addresses == ["127.0.0.1:0"]
