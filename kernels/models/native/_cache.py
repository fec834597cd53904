"""Lets a layer of transformers' DynamicCache keep its keys and values in a paged `KvCache`.

A layer becomes paged when native attention uses it. It turns back into the stock layer as soon as
anything reads or sets its tensors, so whatever transformers or a user does with them stays right.
"""

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from moekit.kernels.cpu_attention import KvCache
from moekit.kernels.decoder.description import CacheShape
from moekit.kernels.models.native import _transformers


class PagedLayer(DynamicLayer):
    paged: KvCache
    dtype: torch.dtype
    keys: Any = _transformers.stock_tensor("keys")
    values: Any = _transformers.stock_tensor("values")

    def first_position(self) -> int:
        """Where the stock layer's tensors would start."""
        return 0

    def release(self) -> Any:
        keys, values = self.paged.read(self.first_position(), self.paged.length)
        _, _, rank, is_latent = self.paged.shape
        if is_latent:  # transformers keeps the latent as the keys, and the rotary part as values.
            keys, values = values, keys[..., rank:]
        del self.paged
        self.__class__ = type(self).__bases__[-1]
        self.keys, self.values = keys.to(self.dtype), values.to(self.dtype)
        return self

    def get_seq_length(self) -> int:
        return self.paged.length

    def batch_select_indices(self, indices: Tensor) -> None:
        self.paged = self.paged.select(torch.arange(self.paged.batch)[indices].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.paged.batch).repeat_interleave(repeats))

    def crop(self, *arguments: Any, **options: Any) -> None:
        if len(arguments) == 1 and arguments[0] <= 0:
            self.paged.resize(max(self.paged.length + int(arguments[0]), 0))
        else:
            super().crop(*arguments, **options)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    # Where the tokens start that the window still needs, or that were recorded to be cropped.
    kept_from = 0
    crop = DynamicSlidingWindowLayer.crop

    def first_position(self) -> int:
        return self.kept_from


def find_layers(cache: Any, windows: Iterable[tuple[int, int]]) -> tuple[list[Any], int] | None:
    """The layer for each pair of an index and a window, and their common length.

    Returns None if a described attention cannot use them.
    """
    if type(cache) is not transformers.DynamicCache or cache.offloading:
        return None
    layers = [_find_layer(cache, index, window) for index, window in windows]
    lengths = {None if layer is None else int(layer.get_seq_length()) for layer in layers}
    if len(lengths) > 1 or (length := lengths.pop()) is None:
        return None
    return layers, length


def _find_layer(cache: Any, index: int, window: int) -> Any:
    while cache.layer_class_to_replicate and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) in (PagedLayer, DynamicLayer):
        return layer
    is_sliding = type(layer) in (PagedSlidingLayer, DynamicSlidingWindowLayer)
    return layer if is_sliding and cache.layers[index].sliding_window == window else None


def page(
    layer: Any, shape: CacheShape, batch: int, dtype: torch.dtype, stored: torch.dtype
) -> KvCache:
    """Makes the layer paged, with `stored` values that it gives back as `dtype`."""
    if not isinstance(layer, PagedLayer):
        length, keys, values = layer.get_seq_length(), layer.keys, layer.values
        start = length - keys.shape[-2] if length else 0
        paged = KvCache(keys.shape[0] if length else batch, *shape, stored)
        paged.release_before(start)
        paged.resize(length)
        if length:
            keys = torch.cat([keys, values], dim=-1) if shape.is_latent else keys
            paged.write(start, keys.detach(), values.detach())
        vars(layer).update(
            keys=None, values=None, paged=paged, dtype=dtype, device=torch.device("cpu")
        )
        layer.is_initialized = True
        layer.__class__ = PagedSlidingLayer if layer.is_sliding else PagedLayer
        if layer.is_sliding:
            layer.kept_from = start
    if layer.paged.batch != batch:
        raise ValueError(
            f"the cache holds {layer.paged.batch} sequences, but the input has {batch}"
        )
    return layer.paged


def finish_step(layer: Any) -> None:
    """Does a sliding layer's bookkeeping, once new tokens are stored."""
    if layer.is_sliding:
        layer.kept_from = _transformers.slide(layer, layer.kept_from, layer.paged.length)
        layer.paged.release_before(layer.kept_from)
