"""Serves a model over OpenAI's API, with transformers' server.

moekit serve MODEL [--port=8000] [--alias=NAME]

MODEL is a Hugging Face name, a folder or a GGUF file. Requests name it so too, or by its alias.
"""

import signal
import socket
import sys

from absl import flags

from moekit import _cli
from moekit.tools import _model_flags

_MODEL = _model_flags.define_for_running()
_ALIAS = flags.DEFINE_string("alias", None, "The model's name in requests. Default: MODEL.")
_HOST = flags.DEFINE_string("host", "127.0.0.1", "Where to listen. The server asks for no key.")
_PORT = flags.DEFINE_integer("port", 8000, "0 takes a free one.", lower_bound=0, upper_bound=65535)


def _check_address(host: str, port: int) -> None:
    """The server would find out only after the model has loaded."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise _cli.UsageError(f"cannot listen on {host}, port {port}: {error}") from error


def main(argv: list[str]) -> None:
    _check_address(_HOST.value, _PORT.value)
    source = _model_flags.open_source(argv, _MODEL)
    from moekit.kernels.models.serving import serve

    # As an exception, so that the queues to the model's process are released.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        serve(source, _HOST.value, _PORT.value, _ALIAS.value)
    except (ImportError, ValueError) as error:
        raise _cli.UsageError(str(error)) from error


if __name__ == "__main__":
    _cli.run(main)
