"""The server. Only the last test starts Ray; the others call the ASGI application in process."""

import asyncio
import json
import os
import re
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import av
import httpx
import numpy as np
import psutil
import pytest
import tifffile
import yaml
from background_job import BackgroundJob
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from support import (
    CM2NET_MODEL,
    CM3T_MODEL,
    ROOT,
    find_free_port,
    wait_until,
    write_action_recording,
    write_numbered_video,
)
from test_deployment import load_kuberay_validator

from cm2ray import Recognizer, UserError
from cm2ray.inference.inputs import read_sample
from cm2ray.serve import forms
from cm2ray.serve.access import read_token_digest
from cm2ray.serve.app import UploadEndpoints, create_app
from cm2ray.serve.batches import predict_with_isolation
from cm2ray.serve.inspection import DurationLimitError, inspect_file
from cm2ray.serve.metrics import Metrics
from cm2ray.serve.settings import TOKEN_VARIABLE, ServeSettings
from cm2ray.serve.sizing import size_for_machine, size_for_shared_cluster
from cm2ray.signals.recordings import Recording

# Ray Serve's own models use a deprecated feature of pydantic.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.serve")

LOCAL_URL = "http://127.0.0.1:8000"
RAYSERVICE = yaml.safe_load((ROOT / "cluster/rayservice.yaml").read_text())


@pytest.fixture(autouse=True)
def environment_without_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer.load(CM2NET_MODEL)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_action_recording(tmp_path_factory.mktemp("clip"), ["moving_up"], 1.4)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording")
    return write_action_recording(directory, ["moving_up", "moving_left"], 1.4)


@pytest.fixture
def client(recognizer):
    return create_client(recognizer)


def build_app(recognizer, predict_sample=None, **options):
    async def predict_alone(sample):
        return predict_with_isolation(recognizer, [sample])[0]

    settings = ServeSettings(str(CM2NET_MODEL), threads=1, **options)
    endpoints = UploadEndpoints(recognizer, settings, predict_sample or predict_alone)
    return create_app(endpoints, Metrics(), read_token_digest())


def create_client(recognizer, **options):
    return TestClient(build_app(recognizer, **options), LOCAL_URL)


def create_async_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=LOCAL_URL)


def read_files(paths):
    return {name: (Path(path).name, Path(path).read_bytes()) for name, path in paths.items()}


def encode_form(paths):
    request = httpx.Request("POST", LOCAL_URL, files=read_files(paths))
    return request.read(), {"Content-Type": request.headers["Content-Type"]}


def run_predict_command(cli, model, inputs, *options):
    arguments = [f"{name}={value}" for name, value in inputs.items()]
    status, output, errors = cli("predict", model, *arguments, *options, "--json")
    assert status == 0, errors
    return output.strip()


def assert_rejected(response, status, cause):
    assert response.status_code == status, response.text
    assert cause in response.json()["detail"]
    assert tempfile.gettempdir() not in response.text


def get_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def write_audio(path, codec, seconds):
    samples = np.random.default_rng(0).integers(-9000, 9000, (1, 16_000 * seconds), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
    frame.sample_rate = 16_000
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 16_000, layout="mono")
        container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize("sensors", [["rgb"], ["rgb", "depth"]])
def test_predict_response_equals_command_output(client, clip, cli, sensors):
    paths = {name: clip[name] for name in sensors}
    response = client.post("/predict", files=read_files(paths))
    assert response.text == run_predict_command(cli, CM2NET_MODEL, paths)
    assert response.json()["label"] == "moving_up"


def test_predict_passes_side_file_and_sample_rate(clip, cli, tmp_path):
    np.save(tmp_path / "track.npy", np.random.default_rng(0).random((28, 3)))
    paths = {"rgb": clip["rgb"], "track": tmp_path / "track.npy"}
    client = create_client(Recognizer.load(CM3T_MODEL))
    response = client.post("/predict", files=read_files(paths), data={"track_fps": "20"})
    assert response.text == run_predict_command(cli, CM3T_MODEL, paths | {"track_fps": 20})
    response = client.post("/predict", files=read_files(paths), data={"track_fps": "40"})
    assert_rejected(response, 422, "track: 0 s to 1.4 s reaches past the end")


def test_events_response_equals_command_output(client, recording, cli):
    response = client.post("/events", files=read_files(recording), data={"step": "0.2"})
    options = "--events", "--step", 0.2
    assert response.text == run_predict_command(cli, CM2NET_MODEL, recording, *options)
    assert [event["label"] for event in response.json()["events"]] == ["moving_up", "moving_left"]


def test_events_reports_notes_in_header(client, clip, recording):
    files = read_files({"rgb": recording["rgb"], "depth": clip["depth"]})
    [note] = json.loads(client.post("/events", files=files).headers["Cm2ray-Notes"])
    assert note.startswith("depth ends at 1.4 s")


def test_events_rejects_invalid_or_too_short_step(recognizer, recording):
    client = create_client(recognizer, max_recording_seconds=5)
    for step, cause in [("0.01", "limit of 50 windows"), ("x", "number"), ("nan", "step must")]:
        response = client.post("/events", files=read_files(recording), data={"step": step})
        assert_rejected(response, 422, cause)


def test_openapi_names_sensors_and_has_no_page(client):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    fields = operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert [name for name in fields if fields[name].get("format") == "binary"] == ["rgb", "depth"]
    assert fields["rgb_fps"] == {"type": "number"}
    assert [client.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_invalid_fields_are_rejected(client, clip):
    video = read_files(clip)["rgb"]
    for parts, cause in [
        ([("rgb", (None, str(clip["rgb"])))], "accepts no path or URL"),
        ([("rgbb", video)], "Did you mean 'rgb'?"),
        ([("rgb", video), ("rgb", video)], "twice"),
        ([("rgb", video), ("rgb_fps", video)], "must be a text field"),
        ([("rgb", video), ("rgb_fps", (None, "0"))], "above 0"),
        ([("rgb_fps", (None, "10"))], "at least one of: rgb, depth"),
        ([("rgb", ("a.mp4", b""))], "rgb: the file is empty"),
        ([("rgb", ("a.mp4", b"text"))], "rgb: it is truncated, corrupt"),
        ([("depth", video)], "depth: "),
    ]:
        assert_rejected(client.post("/predict", files=parts), 422, cause)
    assert_rejected(client.post("/predict", json={"rgb": "a.mp4"}), 415, "multipart/form-data")


def test_file_name_selects_neither_path_nor_track(client, recognizer, tmp_path):
    path = write_numbered_video(tmp_path / "two.mkv", 10, second_stream=True)
    expected = recognizer.predict(rgb=path).probabilities
    assert expected != recognizer.predict(rgb=f"{path}#1").probabilities
    for name in ("two.mkv#1", f"{tmp_path}/written.mkv", "../*.mkv"):
        response = client.post("/predict", files={"rgb": (name, Path(path).read_bytes())})
        assert response.json()["probabilities"] == expected
    assert os.listdir(tmp_path) == ["two.mkv"]


@pytest.mark.parametrize("route", ["/predict", "/events"])
def test_playlist_does_not_read_other_file(client, recognizer, tmp_path, route):
    segment = write_numbered_video(tmp_path / "0.ts", 20)
    playlists = {
        "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{segment}\n#EXT-X-ENDLIST\n",
        "a.mp4": "ffconcat version 1.0\nfile 0.ts\n",
    }
    for name, text in playlists.items():
        # The command line does follow this playlist.
        (tmp_path / name).write_text(text)
        assert recognizer.predict(rgb=tmp_path / name).modalities == ["rgb"]
        files = read_files({"depth": segment, "rgb": tmp_path / name})
        assert_rejected(client.post(route, files=files), 422, "not a playlist")


def test_tiff_stack_is_accepted_unless_it_is_ome(client, recognizer, tmp_path):
    frames = np.random.default_rng(0).integers(800, 2800, (8, 32, 32), np.uint16)
    paths = {"depth": tmp_path / "stack.tif"}
    tifffile.imwrite(paths["depth"], frames)
    response = client.post("/predict", files=read_files(paths))
    assert response.json() == recognizer.predict(**paths).as_json()
    tifffile.imwrite(paths["depth"], frames, ome=True)
    assert_rejected(client.post("/predict", files=read_files(paths)), 422, "OME-TIFF")


@pytest.mark.parametrize("route", ["/predict", "/events"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_truncated_video_is_rejected(client, tmp_path, route, suffix):
    path = Path(write_numbered_video(tmp_path / f"a.{suffix}", 40, options={"g": "1"}))
    content = path.read_bytes()
    assert client.post(route, files={"rgb": (path.name, content)}).status_code == 200
    response = client.post(route, files={"rgb": (path.name, content[: len(content) * 2 // 3 + 1])})
    assert_rejected(response, 422, "truncated")


@pytest.mark.parametrize(
    ("suffix", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("m4a", "aac")]
)
def test_inspection_rejects_long_or_truncated_audio(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    write_audio(path, codec, 3)
    recording = Recording(str(path), sensor="mic")
    inspect_file(recording, "audio", 3)
    with pytest.raises(DurationLimitError, match="mic: it is longer than the limit of 2 s"):
        inspect_file(recording, "audio", 2)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match="truncated"):
        inspect_file(recording, "audio", 3)


def test_inspection_rejects_long_or_truncated_table(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("time,x,y\n" + "".join(f"{row / 10},{row},1\n" for row in range(30)))
    recording = Recording(str(path), sensor="wrist")
    inspect_file(recording, "series", 3)
    with pytest.raises(DurationLimitError):
        inspect_file(recording, "series", 2)
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(UserError, match="its last line is truncated"):
        inspect_file(recording, "series", 3)


def test_truncated_or_empty_body_is_rejected(client, clip):
    body, headers = encode_form(clip)
    for content, cause in [(body[:-100], "truncated"), (b"", "empty"), (b"text", "Invalid")]:
        assert_rejected(client.post("/predict", content=content, headers=headers), 400, cause)


@pytest.mark.parametrize("route", ["/predict", "/events"])
def test_long_video_is_rejected_without_decoding(recognizer, recording, monkeypatch, route):
    monkeypatch.delattr("cm2ray.signals.video.TrackDecoder")
    client = create_client(recognizer, max_clip_seconds=2, max_recording_seconds=2)
    response = client.post(route, files=read_files(recording))
    assert_rejected(response, 413, "rgb: it is longer than the limit of 2 s")


@pytest.mark.parametrize("declares_length", [True, False])
def test_oversized_upload_is_rejected_before_its_end(recognizer, clip, declares_length):
    body, headers = encode_form(clip)
    if declares_length:
        headers["Content-Length"] = str(len(body))
    sent_offsets = []

    async def stream_body():
        for offset in range(0, len(body), 512):
            sent_offsets.append(offset)
            yield body[offset : offset + 512]

    client = create_async_client(build_app(recognizer, max_megabytes=2**-10))
    response = asyncio.run(client.post("/predict", content=stream_body(), headers=headers))
    assert_rejected(response, 413, "larger than the limit")
    assert sent_offsets == ([] if declares_length else [0, 512, 1024])


def test_stalled_upload_overloads_replica_until_timeout(recognizer, clip, monkeypatch):
    monkeypatch.setattr(forms, "IDLE_TIMEOUT_SECONDS", 0.3)
    client = create_async_client(build_app(recognizer, max_requests=1))
    body, headers = encode_form(clip)
    is_stalled = asyncio.Event()

    async def stream_body():
        yield body[:200]
        is_stalled.set()
        await asyncio.sleep(60)

    async def send_requests():
        stalled_request = client.post("/predict", content=stream_body(), headers=headers)
        stalled_task = asyncio.create_task(stalled_request)
        await is_stalled.wait()
        response = await client.post("/predict", content=body, headers=headers)
        assert_rejected(response, 503, "overloaded")
        assert response.headers["Retry-After"] == "1"
        assert (await client.get("/health")).status_code == 200
        assert_rejected(await stalled_task, 408, "sent no data")
        assert (await client.post("/predict", content=body, headers=headers)).status_code == 200

    asyncio.run(send_requests())


def test_bad_sample_does_not_fail_its_batch(recognizer, clip):
    samples = [read_sample(recognizer.model, {name: path}) for name, path in clip.items()]
    bad_sample = samples[0]._replace(sample={"rgb": np.zeros(3)})
    first, error, last = predict_with_isolation(recognizer, [samples[0], bad_sample, samples[1]])
    assert isinstance(error, Exception)
    assert [first, last] == [recognizer.predict(**{name: path}) for name, path in clip.items()]


def test_unexpected_error_is_hidden_and_counted(recognizer, clip):
    async def fail(sample):
        return OSError("/private/path")

    client = create_client(recognizer, predict_sample=fail)
    response = client.post("/predict", files=read_files(clip))
    assert_rejected(response, 500, "Its log has the cause")
    assert "/private" not in response.text
    client.get("/unknown")
    assert get_metric(client, "cm2ray_requests_total", route="/predict", status="500") == 1
    assert get_metric(client, "cm2ray_requests_total", route="other", status="404") == 1


def test_token_is_required_except_for_health(recognizer, clip, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret\n")
    client = create_client(recognizer)
    assert client.get("/health", headers={"Host": "example.com"}).status_code == 200
    for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic secret"}):
        for path in ("/predict", "/events"):
            response = client.post(path, files=read_files(clip), headers=headers)
            assert_rejected(response, 401, "Bearer")
        for path in ("/metrics", "/openapi.json"):
            assert_rejected(client.get(path, headers=headers), 401, "Bearer")
    headers = {"Authorization": "Bearer secret", "Host": "example.com"}
    assert client.post("/predict", files=read_files(clip), headers=headers).status_code == 200


def test_server_without_token_requires_loopback_host_and_origin(client):
    for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"):
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert client.get("/metrics", headers=headers).status_code == 200
    for headers in (
        {"Host": "127.0.0.1.example.com"},
        {"Origin": "https://example.com"},
        {"Origin": "null"},
    ):
        assert_rejected(client.post("/predict", headers=headers), 403, TOKEN_VARIABLE)


def test_command_rejects_bad_arguments_before_starting_ray(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delattr("cm2ray.serve.server.connect_to_cluster")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        for arguments, cause in [
            # The model is invalid too, so nothing could listen on this address.
            ([tmp_path, "--host", "0.0.0.0"], TOKEN_VARIABLE),
            ([tmp_path], "is not a model directory"),
            ([CM2NET_MODEL, "--port", listener.getsockname()[1]], "already in use"),
            ([CM2NET_MODEL, "--max-requests", 0], "max_requests must be"),
        ]:
            status, _, errors = cli("serve", *arguments)
            assert status == 2
            assert cause in errors
            assert len(errors.splitlines()) == 1


def test_existing_proxy_on_other_address_is_rejected(monkeypatch):
    from ray.serve.config import HTTPOptions

    from cm2ray.serve import proxy

    options = HTTPOptions(host="0.0.0.0", port=8000)
    monkeypatch.setattr(proxy.ray_internals, "get_serve_http_options", lambda: options)
    monkeypatch.setattr(proxy.serve, "status", lambda: SimpleNamespace(proxies={"head": "HEALTHY"}))
    assert proxy.ensure_proxy("0.0.0.0", 8000) == "http://0.0.0.0:8000"
    with pytest.raises(UserError, match=re.escape("already listens on 0.0.0.0:8000")):
        proxy.ensure_proxy("127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("choose_sizes", "options", "resources", "expected"),
    [
        (size_for_machine, {}, {"CPU": 2}, ("cpu", 2, 1)),
        (size_for_machine, {}, {"CPU": 16}, ("cpu", 4, 4)),
        (size_for_machine, {"threads": 8}, {"CPU": 16}, ("cpu", 2, 8)),
        (size_for_machine, {}, {"CPU": 16, "GPU": 2}, ("gpu", 2, 8)),
        (size_for_machine, {"device": "cpu"}, {"CPU": 2, "GPU": 1}, ("cpu", 2, 1)),
        (size_for_shared_cluster, {}, {"CPU": 64, "GPU": 8}, ("gpu", 1, 1)),
    ],
)
def test_sizes_follow_cluster_resources(choose_sizes, options, resources, expected):
    settings = choose_sizes(ServeSettings("model", **options), resources)
    assert (settings.device, settings.replicas, settings.threads) == expected


@pytest.mark.parametrize("options", [{"replicas": 3}, {"threads": 3}, {"device": "gpu"}])
def test_sizes_beyond_machine_are_rejected(options):
    with pytest.raises(UserError, match="this machine"):
        size_for_machine(ServeSettings("model", **options), {"CPU": 2})


def test_rayservice_passes_kuberay_schema(real_data):
    validator = load_kuberay_validator(real_data, "RayService")
    validator.validate(RAYSERVICE)
    misspelled = json.loads(json.dumps(RAYSERVICE).replace("secretKeyRef", "secretRef"))
    assert not validator.is_valid(misspelled)


def test_rayservice_config_builds_application_only_with_token(monkeypatch):
    import ray
    from ray.serve.schema import ServeDeploySchema

    from cm2ray.serve.deployment import build_application

    config = ServeDeploySchema.model_validate(yaml.safe_load(RAYSERVICE["spec"]["serveConfigV2"]))
    [application] = config.applications
    assert application.import_path == f"{build_application.__module__}:build_application"
    cluster = RAYSERVICE["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [variable] = group["template"]["spec"]["containers"][0]["env"]
        assert (variable["name"], *variable["valueFrom"]) == (TOKEN_VARIABLE, "secretKeyRef")

    monkeypatch.setattr(ray, "cluster_resources", dict)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(runtime_env={}))
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        build_application(application.args)
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    deployment = build_application(application.args)._bound_deployment
    assert deployment.num_replicas == 2
    assert deployment.ray_actor_options["runtime_env"]["env_vars"]["OMP_NUM_THREADS"] == "2"
    assert "secret" not in repr((deployment.init_args, deployment.ray_actor_options))
    with pytest.raises(ValueError, match="replica_count"):
        build_application(application.args | {"replica_count": 2})


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def list_replicas(job):
    processes = filter(is_alive, job.collect_descendants())
    return [process for process in processes if "ServeReplica" in " ".join(process.cmdline())]


def list_listening_hosts(job):
    hosts = []
    for process in filter(is_alive, [psutil.Process(job.process.pid), *job.collect_descendants()]):
        sockets = process.net_connections()
        hosts += [ip_address(item.laddr.ip) for item in sockets if item.status == "LISTEN"]
    return hosts


@pytest.mark.cluster
def test_command_survives_overload_and_killed_replica_on_loopback(recognizer, clip):
    port = find_free_port()
    arguments = CM2NET_MODEL, "--port", port, "--replicas", 1, "--max-requests", 6
    expected = recognizer.predict(**clip).probabilities
    headers = {"Authorization": "Bearer secret"}
    with (
        BackgroundJob(
            "serve", *arguments, environment=os.environ | {TOKEN_VARIABLE: "secret"}
        ) as job,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as client,
    ):

        def post_clip(_=None):
            return client.post("/predict", files=read_files(clip))

        def count_requests(status):
            return get_metric(client, "cm2ray_requests_total", route="/predict", status=str(status))

        job.wait_for(lambda: f"Serving rgb, depth on http://127.0.0.1:{port}" in job.output)
        assert client.get("/metrics", headers={"Authorization": "none"}).status_code == 401
        with ThreadPoolExecutor(24) as pool:
            responses = list(pool.map(post_clip, range(24)))
        statuses = [response.status_code for response in responses]
        assert set(statuses) == {200, 503}
        for response in responses:
            if response.status_code == 200:
                # The batch size changes the rounding of float32.
                assert response.json()["probabilities"] == pytest.approx(expected, abs=1e-4)
            else:
                assert response.headers["Retry-After"] == "1"
        wait_until(lambda: count_requests(200) + count_requests(503) == len(statuses), 10)
        assert get_metric(client, "cm2ray_batch_size_sum") == statuses.count(200)

        [replica] = list_replicas(job)
        replica.kill()
        job.wait_for(lambda: post_clip().status_code == 200)
        assert len(list_replicas(job)) == 1
        wait_until(lambda: count_requests(200) == statuses.count(200) + 1, 10)
        hosts = list_listening_hosts(job)
        assert hosts
        assert all(host.is_loopback for host in hosts), hosts

        assert job.kill(signal.SIGTERM) == 128 + signal.SIGTERM
        wait_until(lambda: not any(map(is_alive, job.collect_descendants())), 10)
        assert "secret" not in job.output
        assert "Traceback" not in job.output
