import gzip
import json
import re
import shlex
import subprocess
import tomllib
from importlib.resources import files
from unittest import mock

import jsonschema
import pytest
import yaml
from support import ROOT

from cm2ray.config import load_settings, parse_arguments

FILES = [ROOT / "cluster/raycluster.yaml", *sorted(ROOT.glob("cluster/rayjob-*.yaml"))]


def read_first_document(path):
    return next(yaml.safe_load_all(path.read_text()))


def read_image_environment():
    """The variables of the Dockerfile's ENV instructions, as `docker inspect` lists them."""
    instructions = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", " ")
    return " ".join(re.findall(r"^ENV (.+)", instructions, re.MULTILINE)).split()


def make_schema_strict(schema):
    """Kubernetes' strict validation rejects fields that the schema does not list."""
    if isinstance(schema, dict):
        schema = {key: make_schema_strict(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


def load_kuberay_validator(real_data, kind):
    compressed = (real_data / f"kuberay/ray.io_{kind.lower()}s.yaml.gz").read_bytes()
    versions = yaml.load(gzip.decompress(compressed), yaml.CSafeLoader)["spec"]["versions"]
    schema = next(v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    return jsonschema.Draft4Validator(make_schema_strict(schema))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_resource_passes_kuberay_schema(real_data, path):
    resource = read_first_document(path)
    validator = load_kuberay_validator(real_data, resource["kind"])
    validator.validate(resource)
    misspelled = json.loads(json.dumps(resource).replace("runAsNonRoot", "runAsNoRoot"))
    assert not validator.is_valid(misspelled)


def test_cluster_uses_token_auth_and_non_root_pods_without_ingress():
    import ray

    spec = read_first_document(FILES[0])["spec"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    head = spec["headGroupSpec"]
    assert (head["serviceType"], head["enableIngress"]) == ("ClusterIP", False)
    pods = [group["template"]["spec"] for group in (head, *spec["workerGroupSpecs"])]
    pods += [
        read_first_document(path)["spec"]["submitterPodTemplate"]["spec"] for path in FILES[1:]
    ]
    assert [pod["securityContext"]["runAsNonRoot"] for pod in pods] == [True] * 6


def test_rayjobs_share_cluster_cache_and_tracker_but_not_output_or_name():
    specs = [read_first_document(path)["spec"] for path in FILES[1:]]
    cluster_name = read_first_document(FILES[0])["metadata"]["name"]
    assert [spec["clusterSelector"] for spec in specs] == [{"ray.io/cluster": cluster_name}] * 3
    jobs = [load_settings(*parse_arguments(shlex.split(spec["entrypoint"])[2:])) for spec in specs]
    shared_values = {(job.device, job.cache, *job.trackers) for job in jobs}
    assert shared_values == {("gpu", "s3://BUCKET/cache", "mlflow")}
    assert len({job.output for job in jobs}) == len({job.name for job in jobs}) == 3


def test_ray_up_config_passes_ray_schema():
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    config = read_first_document(ROOT / "cluster/ray-up.yaml")
    jsonschema.validate(config, schema)
    assert config["head_node_type"] in config["available_node_types"]


def test_ray_up_starts_container_with_readable_token_and_visible_gpus():
    """Ray's Docker runner builds the command, against a mock of a GPU host."""
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
    from ray.autoscaler._private.command_runner import DockerCommandRunner

    config = read_first_document(ROOT / "cluster/ray-up.yaml")
    commands = []
    outputs = {
        "command -v": "/usr/bin/docker",
        ".Config.Env": json.dumps(read_image_environment()),
        ".Runtimes": "nvidia-container-runtime",
        "meminfo": "MemAvailable: 1000000 kB",
    }

    def run_on_host(command, **options):
        commands.append(command)
        return next((text for key, text in outputs.items() if key in command), "").encode()

    with mock.patch("ray.autoscaler._private.command_runner.SSHCommandRunner") as ssh_runner:
        ssh_runner.return_value.configure_mock(run=run_on_host, cluster_name="cm2ray")
        runner = DockerCommandRunner(config["docker"])
    runner.run_init(as_head=True, file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True)
    [arguments] = [command.split() for command in commands if command.startswith("docker run")]
    assert arguments[arguments.index("-v") + 1].endswith(":/home/ray/.ray/auth_token")
    assert {"--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=all"} <= set(arguments)
    assert not any(entry.startswith("NVIDIA_VISIBLE") for entry in read_image_environment())


def test_ray_up_requires_login_user_with_image_uid_and_docker_access():
    config = read_first_document(ROOT / "cluster/ray-up.yaml")
    image_uid = re.search(r"^USER (\d+)", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    uid_check, group_change = config["initialization_commands"]
    for uid, expected_status in ((image_uid[1], 0), ("1001", 1)):
        script = f"id() {{ echo {uid}; }}; {uid_check}"
        assert subprocess.run(["bash", "-c", script]).returncode == expected_status
    assert "--groups docker" in group_change


def test_image_uses_project_python_constraints_and_version():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-" in dockerfile
    instructions = " ".join(dockerfile.replace("\\\n", " ").split())
    assert (
        "--constraint constraints.txt --build-constraint constraints.txt '.[mlflow]'"
        in instructions
    )
    paths = [*ROOT.glob("cluster/*"), ROOT / "docs/kubernetes.md"]
    tags = {tag for path in paths for tag in re.findall(r"/cm2ray:(\S+)", path.read_text())}
    assert tags == {tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]}
