"""Fast Mixture-of-Experts kernels, their benchmarks, and the golden data that checks them."""

import importlib
import warnings

import wrapt

__version__ = "0.1.0"


@wrapt.when_imported("transformers.quantizers.auto")
def _register_quantizer(_: object) -> None:
    """Waits for transformers, which takes seconds to import and has no entry point for this."""
    try:
        importlib.import_module("moekit._quantizer_entry")
    except Exception as error:  # This runs inside transformers' import, which must still succeed.
        warnings.warn(f"from_pretrained cannot open moekit's packed models: {error}", stacklevel=1)
