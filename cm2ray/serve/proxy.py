"""Starting Serve's HTTP proxy on an address, or checking that the cluster's proxy has it."""

import ray
from ray import serve

from cm2ray.errors import UserError
from cm2ray.runtime import ray_internals
from cm2ray.serve.address import find_bind_error, format_address


def ensure_proxy(host: str, port: int) -> str:
    """The URL of a proxy that listens on exactly this address."""
    if ray_internals.get_serve_http_options() is None:
        _start_proxy(host, port)
    # Serve ignores the requested address if it is already running.
    options = ray_internals.get_serve_http_options()
    if not serve.status().proxies:
        raise UserError("Ray Serve runs on this cluster without an HTTP proxy. Restart it with one")
    if (options.host, options.port) != (host, port):
        raise UserError(
            f"This cluster's Serve proxy already listens on "
            f"{format_address(options.host, options.port)}, not on {format_address(host, port)}. "
            f"Give --host {options.host} --port {options.port}"
        )
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{format_address(host, port)}"


def _start_proxy(host: str, port: int) -> None:
    on_head_node = ray.remote(num_cpus=0, resources={ray_internals.HEAD_NODE_RESOURCE: 0.001})
    if message := ray.get(on_head_node(find_bind_error).remote(host, port)):
        raise UserError(message)
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
