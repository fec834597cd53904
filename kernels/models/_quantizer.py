"""Lets `from_pretrained` open a packed folder, through transformers' quantizer interface.

`from_pretrained` returns the object that it built, whatever a quantizer gives back. That object is
therefore emptied before any weight is read, and afterwards takes over the state of a model that
is built as `load_model` builds it. moekit/_quantizer_entry.py registers the quantizer.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer

from moekit.kernels.base.cpu import default_pool
from moekit.kernels.base.torch.checks import checked_device
from moekit.kernels.checkpoints import FIRST_DENSE_FILE
from moekit.kernels.models._checkpoint import open_checkpoint
from moekit.kernels.models._load import build_model, checked_dtype, install_methods
from moekit.kernels.models._memory_plan import Request

# These say how a model is stored or loaded, and not what it computes.
_LOADING_SETTINGS = ("dtype", "quantization_config", "transformers_weights", "_name_or_path")


class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # So transformers refuses a checkpoint that is not packed.
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def update_device_map(self, device_map: dict[str, Any] | str | None) -> None:
        device = "cuda" if device_map and torch.cuda.is_available() else "cpu"
        if isinstance(device_map, dict):
            if len(devices := set(device_map.values())) != 1:
                raise ValueError(
                    "a packed model takes one device: to divide its experts between the CPU and "
                    "the GPU, use load_model(..., gpu_experts=...)"
                )
            device = devices.pop()
        self._device = checked_device(device)

    def _update_config(self, config: Any) -> Any:
        self._settings = config.get_text_config().to_dict()
        self._attention = config._attn_implementation
        config.transformers_weights = FIRST_DENSE_FILE  # It must find a file, but takes nothing.
        if self._device.type == "cpu":
            config.dtype = torch.float32  # This is what no `dtype` means to `load_model`.
        return config

    # The hook that is given the configuration, in transformers 5.17 and in later versions.
    update_tp_plan = update_attn_implementation = _update_config

    def preprocess_model(
        self, model: Any, dtype: torch.dtype, checkpoint_files: list[str], **others: Any
    ) -> None:
        self._dtype, self._folder = checked_dtype(dtype), Path(checkpoint_files[0]).parent
        if not model.can_generate():
            raise ValueError(
                f"a packed model is a causal language model, not a {type(model).__name__}: "
                "open it with AutoModelForCausalLM"
            )
        stored = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        for name, value in stored.get_text_config().to_dict().items():
            if name not in _LOADING_SETTINGS and self._settings.get(name) != value:
                raise ValueError(
                    f"from_pretrained cannot change a packed model's {name}: edit its config.json, "
                    "or the loaded model's config"
                )
        model._modules.clear()
        model.all_tied_weights_keys = {}
        model._keys_to_ignore_on_load_unexpected = {".*"}
        # transformers asks a model's first parameter for its device.
        model.stand_in = torch.nn.Parameter(torch.empty(0))
        model._keys_to_ignore_on_load_missing = {".*"}
        model.initialize_weights = lambda: None

    def postprocess_model(self, model: Any, **others: Any) -> None:
        name, generation_config = model.name_or_path, model.generation_config
        if Path(name).is_dir():
            checkpoint = open_checkpoint(self._folder)
        else:  # A snapshot's folder is named after its commit.
            checkpoint = open_checkpoint(name, revision=self._folder.name)
        gpu_experts = 0 if self._device.type == "cpu" else "auto"
        request = Request(None, None, self._dtype or checkpoint.dtype, self._device, gpu_experts)
        built = build_model(checkpoint, request, default_pool(), self._attention)
        model.__class__, model.__dict__ = type(built), vars(built)
        model.generation_config = generation_config
        install_methods(model, default_pool())
