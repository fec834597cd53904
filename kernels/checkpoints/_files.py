"""Finds a model's files in a folder or on the hub, and downloads only those that are needed."""

import dataclasses
import glob
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moekit.kernels.checkpoints import _stored
from moekit.kernels.checkpoints._encodings import decode
from moekit.kernels.checkpoints._stored import INDEX_FILE, SINGLE_FILE, CheckpointError
from moekit.kernels.checkpoints._weights import Weight

MANIFEST = "moekit.json"
# The configuration, the tokenizer and the licence.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*")


@dataclasses.dataclass(frozen=True)
class Files:
    name: str
    folder: Path
    revision: str | None = None
    on_hub: bool = False

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Files":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path)
        if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise CheckpointError(f"{name} is not a folder")
        folder = _download(name, revision, SMALL_FILES)
        # A snapshot's folder is named after its commit, which keeps later downloads on that commit.
        return cls(name, folder, folder.name, on_hub=True)

    def is_packed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def copy_small_files(self, folder: Path) -> None:
        """Leaves out those that list weights, since the weights are not copied."""
        for path in {path for pattern in SMALL_FILES for path in self.folder.glob(pattern)}:
            if path.is_file() and not path.name.endswith(".index.json") and path.name != MANIFEST:
                shutil.copyfile(path, folder / path.name)

    def fetch(self, names: Iterable[str]) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        if self.on_hub and missing:
            _download(self.name, self.revision, map(glob.escape, missing))

    def read_config(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """config.json without its quantisation settings, and those settings."""
        config = _stored.read_json(self.folder / "config.json")
        for owner in (config, config.get("text_config") or {}):
            for key in ("text_config", "quantization_config"):
                if not isinstance(value := owner.get(key), dict | None):
                    path = self.folder / "config.json"
                    raise CheckpointError(f"{path}: {key} must be a JSON object, got {value!r}")
        config.pop("transformers_weights", None)  # A packed folder's is for `from_pretrained`.
        inner = (config.get("text_config") or {}).pop("quantization_config", None)
        return config, config.pop("quantization_config", None) or inner or {}

    def read_safetensors(self) -> tuple[dict[str, Weight], Path]:
        """The weights under their unquantised names, and the file that lists them."""
        # Not `*.safetensors`: many repositories hold a second copy in another layout.
        if self.on_hub:
            sharded = (self.folder / INDEX_FILE).is_file()
            names = _stored.shard_of_tensor(self.folder).values() if sharded else [SINGLE_FILE]
            self.fetch(set(names))
        tensors, settings = _stored.read_folder(self.folder), self.read_config()[1]
        try:
            weights = decode(tensors, settings, self.folder)
        except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            if isinstance(error, CheckpointError) or not settings:
                raise
            raise CheckpointError(
                f"{self.folder / 'config.json'}: quantization_config has a value of the wrong "
                f"type or size: {error}"
            ) from error
        single = self.folder / SINGLE_FILE
        return weights, single if single.is_file() else self.folder / INDEX_FILE


def _download(name: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub  # A local folder is read without it.

    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*patterns])
        )
    except (OSError, ValueError) as error:
        # Offline, with a cache that transformers filled. A needed file is missed by name later.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        reason = " ".join(str(error).split())  # The first line is only a status code.
        raise CheckpointError(
            f"{name} is not a folder, and cannot be fetched from the Hugging Face hub: {reason}"
        ) from error
