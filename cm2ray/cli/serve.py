"""The command that serves a model over HTTP."""

from functools import partial
from typing import Annotated

import typer

from cm2ray.cli.inference import Model
from cm2ray.serve.settings import TOKEN_VARIABLE, ServeSettings


def serve(
    model: Model,
    host: Annotated[
        str, typer.Option(help=f"The address. Any but loopback needs {TOKEN_VARIABLE} to be set.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The TCP port.")] = 8000,
    replicas: Annotated[
        int | None,
        typer.Option(help="Copies of the model. By default, one for each GPU, or up to 4 on CPUs."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(help="CPUs for each replica. By default, an equal part of all.")
    ] = None,
    device: Annotated[
        str, typer.Option(help="Where the model runs: auto, cpu or gpu.")
    ] = ServeSettings.device,
    max_megabytes: Annotated[
        float, typer.Option(help="The size limit of a request.")
    ] = ServeSettings.max_megabytes,
    max_clip_seconds: Annotated[
        float, typer.Option(help="The duration limit of a file for /predict.")
    ] = ServeSettings.max_clip_seconds,
    max_recording_seconds: Annotated[
        float, typer.Option(help="The duration limit of a file for /events.")
    ] = ServeSettings.max_recording_seconds,
    max_requests: Annotated[
        int, typer.Option(help="Concurrent requests of each replica. Further ones get 503.")
    ] = ServeSettings.max_requests,
) -> None:
    """Serve predictions for uploaded files over HTTP.

    \b
    cm2ray serve runs/a/model
    curl -F rgb=@clip.mp4 http://127.0.0.1:8000/predict
    """
    settings = ServeSettings(
        model=model,
        replicas=replicas,
        threads=threads,
        device=device,
        max_megabytes=max_megabytes,
        max_clip_seconds=max_clip_seconds,
        max_recording_seconds=max_recording_seconds,
        max_requests=max_requests,
    )
    from cm2ray.serve.server import run_server

    run_server(settings, host, port, partial(print, flush=True))
