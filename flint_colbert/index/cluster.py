"""Join a Ray cluster, or start a private one that stays on loopback. Nothing else imports Ray."""

import os
import secrets
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from flint_colbert.errors import FlintError, Unavailable, first_line, require_extra

RETRIES = 3  # of a task or a call whose worker has died

_LOOPBACK = "127.0.0.1"
_starting = threading.Lock()


def connect(address: str | None = None) -> Any:
    """The `ray` module, connected. A connection that the program already has is used as it is."""
    with _starting:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return sys.modules["ray"]
        quiet = {"logging_level": "error", "log_to_driver": False}
        if address := address or os.environ.get("RAY_ADDRESS"):
            try:
                require_extra("ray", "ray").init(address, **quiet)
            except (ConnectionError, ValueError) as error:
                raise Unavailable(f"cannot join the Ray cluster at {address}: {first_line(error)}") from None
        else:
            with on_loopback() as ray:
                ray.init("local", _node_ip_address=_LOOPBACK, include_dashboard=False, **quiet)
        return sys.modules["ray"]


@contextmanager
def on_loopback() -> Iterator[Any]:
    """Yield `ray`, whose processes will stay on this machine if they are started inside the block.

    By default Ray probes a public address to find its own, listens on every interface, and asks cloud metadata
    services who it is unless the home folder has a cluster's config.
    """
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = f"http://{_LOOPBACK}:9"
    # Whoever can reach Ray's ports can run code, and loopback is open to every user of the machine.
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex()}
    ray = require_extra("ray", "ray")
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # in case the program had imported it already
    moved = {"HOME": _home().name, "HF_HOME": HF_HOME, "PYTHONUSERBASE": site.getuserbase()}
    before = {name: os.environ[name] for name in moved if name in os.environ}
    os.environ.update(moved)
    try:
        yield ray
    finally:
        for name in moved:
            del os.environ[name]
        os.environ.update(before)


def gather(references: list[Any], what: str) -> list[Any]:
    """The results of tasks, with a failure in any of them as ours."""
    ray = sys.modules["ray"]
    try:
        return list(ray.get(references))
    except ray.exceptions.RayError as error:
        for reference in references:
            ray.cancel(reference)
        cause = getattr(error, "cause", None)
        if isinstance(cause, FlintError | OSError):
            raise cause from None
        raise Unavailable(f"{what} failed on Ray: {first_line(cause or error)}") from error


@cache
def _home() -> tempfile.TemporaryDirectory[str]:
    home = tempfile.TemporaryDirectory(prefix="flint-ray-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home
