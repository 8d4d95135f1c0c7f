"""Eight clients against a plain FastAPI wrapper, and then against `cm2ray serve`.

BASELINE_SITE is a directory into which commit 9a58a16 is installed with `pip install --target`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from urllib3 import encode_multipart_formdata

from cm2ray import Recognizer
from cm2ray.data.manifest_reading import read_manifest
from cm2ray.serve.settings import TOKEN_VARIABLE

HOST = "127.0.0.1"
CLIENT_COUNT = 8
MAX_CLIP_COUNT = 32
WARM_UP_SECONDS = 3
START_TIMEOUT_SECONDS = 180


class Upload(NamedTuple):
    """The body is encoded in advance, because the clients share the server's cores."""

    body: bytes
    content_type: str
    expected_label: str


def build_uploads(model: str, manifest: str) -> list[Upload]:
    """The files of some test clips, with the label that ``predict`` gives them."""
    recognizer = Recognizer.load(model)
    clips = [clip for clip in read_manifest(manifest).clips if clip.split == "test"]
    uploads = []
    for clip in clips[:: max(len(clips) // MAX_CLIP_COUNT, 1)][:MAX_CLIP_COUNT]:
        sensors = [name for name in recognizer.modalities if name in clip.sources]
        paths = {name: Path(clip.sources[name].recording.uri) for name in sensors}
        files = {name: (path.name, path.read_bytes()) for name, path in paths.items()}
        uploads.append(Upload(*encode_multipart_formdata(files), recognizer.predict(**paths).label))
    if not uploads:
        sys.exit(f"{manifest} has no test clips")
    return uploads


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


@contextmanager
def start_server(arguments: Sequence[str], variables: dict[str, str]) -> Iterator[int]:
    """Run Python with ``arguments`` and a port, and yield the port once the server is healthy."""
    port = find_free_port()
    command = [sys.executable, *arguments, str(port)]
    with subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr) as process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start: {' '.join(command)}")
                time.sleep(0.5)
            yield port
        finally:
            process.terminate()


def run_client(port: int, uploads: Iterator[Upload], deadline: float) -> list[bool | None]:
    """Whether each response had the expected label, or ``None`` for an error status."""
    outcomes = []
    with closing(HTTPConnection(HOST, port)) as connection:
        while time.monotonic() < deadline:
            upload = next(uploads)
            headers = {"Content-Type": upload.content_type}
            connection.request("POST", "/predict", upload.body, headers)
            response = connection.getresponse()
            content = response.read()
            if response.status == HTTPStatus.OK:
                outcomes.append(json.loads(content)["label"] == upload.expected_label)
            else:
                outcomes.append(None)
    return outcomes


def run_clients(port: int, uploads: Sequence[Upload], seconds: float) -> list[bool | None]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = []
        for index in range(CLIENT_COUNT):
            first_index = index * len(uploads) // CLIENT_COUNT
            client_uploads = islice(cycle(uploads), first_index, None)
            futures.append(pool.submit(run_client, port, client_uploads, deadline))
        return [outcome for future in futures for outcome in future.result()]


def measure_throughput(name: str, port: int, uploads: Sequence[Upload], seconds: float) -> float:
    """Print and return the successful requests a second."""
    run_clients(port, uploads, WARM_UP_SECONDS)
    start_time = time.monotonic()
    outcomes = run_clients(port, uploads, seconds)
    error_count = outcomes.count(None)
    throughput = (len(outcomes) - error_count) / (time.monotonic() - start_time)
    print(
        f"{name:14}{throughput:7.1f} requests/s; {outcomes.count(True)} of {len(outcomes)} "
        f"had predict's label, and {error_count} failed",
        flush=True,
    )
    return throughput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline_site")
    parser.add_argument("model")
    parser.add_argument("manifest", help="Each test clip must be one entire file for each sensor.")
    parser.add_argument("served_model", nargs="?", help="The model of `cm2ray serve`.")
    parser.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()

    uploads = build_uploads(arguments.model, arguments.manifest)
    baseline_command = [str(Path(__file__).with_name("serving_baseline.py")), arguments.model]
    with start_server(baseline_command, {"PYTHONPATH": arguments.baseline_site}) as port:
        baseline_throughput = measure_throughput("FastAPI", port, uploads, arguments.seconds)

    if arguments.served_model:
        uploads = build_uploads(arguments.served_model, arguments.manifest)
    serve_command = ["-m", "cm2ray", "serve", arguments.served_model or arguments.model, "--port"]
    with start_server(serve_command, {TOKEN_VARIABLE: ""}) as port:
        throughput = measure_throughput("cm2ray serve", port, uploads, arguments.seconds)
    if not baseline_throughput:
        sys.exit("Every request to the baseline failed")
    print(f"{'ratio':14}{throughput / baseline_throughput:7.2f}")


if __name__ == "__main__":
    main()
