"""Times the quantised all-reduces beside the back end's own, and checks each result first.

Starts --ranks local ranks on loopback or, under torchrun, joins its ranks. --mode chooses:

  sweep     time, bytes on the wire and error, by size
  layer     the expert-parallel layer
  kernels   the fused passes alone, against the memory's bandwidth
  training  a small DDP run with and without the compression hook and error feedback
  model     the cost model's prediction for 8 to 256 ranks
"""

import dataclasses
import math

from absl import flags

from moekit import _cli
from moekit.bench.collectives import cost_model, kernels, launch, layer, sweep, training
from moekit.bench.collectives.ranks import Ranks
from moekit.bench.harness import options
from moekit.bench.harness.devices import Device
from moekit.bench.harness.runner import Runner
from moekit.bench.harness.timing import Schedule
from moekit.bench.shapes import SHAPES
from moekit.kernels.collectives.planning import ALGORITHMS
from moekit.kernels.collectives.wire_formats import FORMATS

_MODES = ["sweep", "layer", "kernels", "training", "model"]
_SWEEP_KIB = [16, 64, 256, 1024, 4096, 16384, 32768, 131072]

_MODE = flags.DEFINE_enum("mode", "sweep", _MODES, "What to measure.")
_RANKS = flags.DEFINE_integer("ranks", 2, "Local ranks to start.", lower_bound=1)
_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "cuda"], "Where the tensors are.")
_BACKEND = flags.DEFINE_enum("backend", None, ["gloo", "nccl"], "Default: the device's own.")
_TIMEOUT = flags.DEFINE_integer("timeout", 300, "Seconds to wait for a rank.", lower_bound=1)
_SIZES = flags.DEFINE_list(
    "sizes_kib",
    [],
    "Sizes of the tensor in bf16. Default: 16 KiB to 128 MiB, or 256 MiB for kernels.",
)
_FORMATS = flags.DEFINE_list("formats", ["int8", "fp8", "mxfp8"], "Wire formats.")
_ALGORITHM = flags.DEFINE_enum("algorithm", "auto", ALGORITHMS, "For our all-reduces.")
_SHAPE = flags.DEFINE_enum("shape", "granite-1b", list(SHAPES), "The layer's shape.")
_TOKENS = flags.DEFINE_list("tokens", ["1", "32", "512"], "The layer's tokens on each rank.")
_LINK = flags.DEFINE_float(
    "link_gbits", None, "What each rank can send, in Gbit/s. Adds the cost model's prediction."
)
_LATENCY = flags.DEFINE_float("message_us", 30, "The cost model's time for each message.")
_CODEC = flags.DEFINE_float("codec_gbs", 5, "The cost model's compression rate, in GB/s of bf16.")
_OUTPUT = options.define_output()
_SCHEDULE = options.define_schedule("warm_up", "iterations", Schedule(seconds=0.5))

for _flag in (_LINK, _LATENCY, _CODEC):
    flags.register_validator(
        _flag, lambda value: value is None or 0 < value < math.inf, "must be positive and finite"
    )


def _model(link_gbits: float) -> cost_model.Model:
    link, codec = link_gbits * 1e9 / 8, _CODEC.value * 1e9
    return cost_model.Model(link, _LATENCY.value / 1e6, codec, _DEVICE.value)


def main(argv: list[str]) -> None:
    options.refuse_arguments(argv)
    mode, formats = _MODE.value, options.choices(_FORMATS, FORMATS)
    sizes_kib = options.integers(_SIZES) or ([262144] if mode == "kernels" else _SWEEP_KIB)
    counts, tokens = [kib * 512 for kib in sizes_kib], options.integers(_TOKENS)
    if mode == "model":
        if _OUTPUT():
            raise _cli.UsageError("--mode=model measures nothing, so it has no records to --output")
        rates = [1, 10, 25, 100] if _LINK.value is None else [_LINK.value]
        print(cost_model.table([_model(rate) for rate in rates], counts))
        return
    if mode == "kernels":
        schedule = dataclasses.replace(_SCHEDULE(), cold_cache=True)
        runner = Runner("all_reduce", _OUTPUT(), schedule, Device(_DEVICE.value))
        kernels.run(runner, counts, formats)
        return

    def run_rank(device: Device) -> None:
        ranks = Ranks(_OUTPUT(), _SCHEDULE(), device)
        if mode == "sweep":
            model = None if _LINK.value is None else _model(_LINK.value)
            sweep.run(ranks, counts, formats, _ALGORITHM.value, model)
        elif mode == "layer":
            layer.run(ranks, _SHAPE.value, tokens, formats)
        else:
            training.run(ranks, formats)
        ranks.finish()

    backend = _BACKEND.value or ("nccl" if _DEVICE.value == "cuda" else "gloo")
    launch.run(run_rank, _RANKS.value, _DEVICE.value, backend, _TIMEOUT.value)


if __name__ == "__main__":
    _cli.run(main)
