"""Lets transformers' DynamicCache keep its keys and values at fixed addresses, for a graph.

The first decoded token binds a layer to its buffers. It turns back into the stock layer as soon as
anything reads or sets its tensors, so whatever transformers or a user does with them stays right.
"""

import weakref
from typing import Any

import torch
import transformers
from torch import Tensor

from moekit.kernels.models.graph import _capture
from moekit.kernels.models.native import _transformers

_MIN_GROWTH = 512
# A context up to this size outlives its cache, so that the next prompt needs no new graph.
SPARE_BYTES = 256 << 20
_FULL, _SLIDING = _transformers.GROWING_LAYERS


def capacity_for(tokens: int) -> int:
    """Rounds up by at most 512 tokens or a quarter, whichever is more."""
    step = max(_MIN_GROWTH, 1 << max(tokens.bit_length() - 3, 0))
    return -(-tokens // step) * step


class Context:
    """The buffers of one cache, by layer, and the graphs that were captured on them."""

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.batch, self.capacity, self.device = batch, capacity, device
        self.length = torch.zeros(1, dtype=torch.int64, device=device)
        self.mask = torch.zeros(batch, capacity, dtype=torch.bool, device=device)
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}
        self.graphs: dict[Any, Any] = {}
        # The graph that was started ahead of its call, its position, and whether it has a mask.
        self.started: tuple[Any, int, bool] | None = None
        self.layers: weakref.WeakSet[BoundLayer] = weakref.WeakSet()

    def is_small(self) -> bool:
        return sum(t.nbytes for pair in self.buffers.values() for t in pair) <= SPARE_BYTES

    def settle(self) -> None:
        """Call this before writing to the buffers. It gives up a step that was started ahead."""
        self.started = None
        _capture.join(self.device)

    def close(self) -> None:
        """From now on each layer's buffers are freed as soon as it leaves them."""
        self.settle()
        self.buffers, self.graphs, self.capacity = {}, {}, 0

    def bind(self, index: int, layer: Any) -> None:
        length = int(layer.get_seq_length())
        sources = layer.views() if isinstance(layer, BoundLayer) else (layer.keys, layer.values)
        kinds = [((*t.shape[:2], self.capacity, t.shape[3]), t.dtype) for t in sources]
        if [(t.shape, t.dtype) for t in self.buffers.get(index, ())] != kinds:
            keys, values = (torch.empty(s, dtype=dtype, device=self.device) for s, dtype in kinds)
            self.buffers[index], self.graphs = (keys, values), {}
        first = length - sources[0].shape[2]
        for buffer, source in zip(self.buffers[index], sources, strict=True):
            # A masked NaN from an earlier prompt would still spoil the sums.
            buffer.zero_()[:, :, first:length] = source
        if isinstance(layer, BoundLayer):
            layer.context.layers.discard(layer)
        state = {"context": self, "buffers": self.buffers[index], "first": first, "length": length}
        vars(layer).update(state, keys=None, values=None)
        layer.__class__ = BoundSlidingLayer if layer.is_sliding else BoundLayer
        self.layers.add(layer)


class BoundLayer(_FULL):  # type: ignore[misc, valid-type]
    """The stock layer would hold the positions from `first` to `length` of the buffers."""

    context: Context
    buffers: tuple[Tensor, Tensor]
    first: int
    length: int
    keys: Any = _transformers.stock_tensor("keys")
    values: Any = _transformers.stock_tensor("values")

    def views(self) -> list[Tensor]:
        return [buffer[:, :, self.first : self.length] for buffer in self.buffers]

    def release(self) -> Any:
        keys, values = (view.clone() for view in self.views())
        self.context.layers.discard(self)
        del self.context, self.buffers, self.first, self.length
        self.__class__ = type(self).__bases__[-1]
        self.keys, self.values = keys, values
        return self

    def advance(self) -> None:
        self.length += 1

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) != self.context.batch:
            self.release().reorder_cache(beam_idx)
            return
        if self.context.started:
            self.context.settle()
        for view in self.views():
            view.copy_(view.index_select(0, beam_idx.to(view.device)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.release().__reduce_ex__(protocol)


class BoundSlidingLayer(BoundLayer, _SLIDING):  # type: ignore[misc, valid-type]
    def advance(self) -> None:
        self.length += 1
        self.first = _transformers.slide(self, self.first, self.length)


def growing_layers(cache: Any, batch: int) -> tuple[dict[int, Any], int]:
    """The layers that hold keys, by index, and their length. Raises ValueError if they are odd."""
    if type(cache) is not transformers.DynamicCache or cache.offloading:
        kind = (
            "offloaded" if type(cache) is transformers.DynamicCache else f"a {type(cache).__name__}"
        )
        raise ValueError(f"the cache is {kind}")
    layers = {}
    for index, layer in enumerate(cache.layers):
        if type(layer) in (BoundLayer, BoundSlidingLayer):
            fits = layer.context.batch == batch
        elif _transformers.is_steady(layer):
            continue
        elif type(layer) in (_FULL, _SLIDING):
            pair = layer.keys, layer.values
            fits = all(
                t.dim() == 4
                and (len(t), t.shape[2]) == (batch, pair[0].shape[2])
                and not t.requires_grad
                for t in pair
            )
        else:
            raise ValueError(f"the cache has a {type(layer).__name__}")
        if not fits:
            raise ValueError("the cache does not hold plain keys and values for this batch")
        layers[index] = layer
    lengths = {int(layer.get_seq_length()) for layer in layers.values()}
    if len(lengths) > 1:
        raise ValueError("the cache's layers have different lengths")
    return layers, max(lengths, default=0)


class Contexts:
    """Finds a context for each cache of one model."""

    def __init__(self) -> None:
        self._spare: Context | None = None

    def bind(
        self, layers: dict[int, Any], device: torch.device, batch: int, tokens: int, slack: float
    ) -> Context:
        """Makes room for `tokens`. A spare context may be `slack` times as large as a new one."""
        owners = [vars(layer).get("context") for layer in layers.values()]
        own = next(filter(None, owners), None)
        if own and tokens <= own.capacity and owners.count(own) == len(owners) == len(own.buffers):
            return own

        def suits(context: Context | None) -> bool:
            return (
                context is not None
                and (context.batch, context.device) == (batch, device)
                and tokens <= context.capacity <= slack * capacity_for(tokens)
                and context.buffers.keys() == layers.keys()
                and set(context.layers) <= set(layers.values())
            )

        context = next(filter(suits, (own, self._spare)), None)
        # Generating may go on inside or outside inference mode, and both can write to these.
        with torch.inference_mode(False), torch.no_grad():
            if context is None:
                self._spare = None
                if own:
                    own.close()
                context = Context(batch, capacity_for(tokens), device)
            context.settle()
            for (index, layer), owner in zip(layers.items(), owners, strict=True):
                if owner is not context:
                    context.bind(index, layer)
        self._spare = context if context.is_small() else None
        return context


def release(cache: Any) -> None:
    """Turns every layer back, without holding a large cache twice."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, BoundLayer):
            if layer.context.buffers and not layer.context.is_small():
                layer.context.close()
            layer.release()
