"""Runs a plan's cases with one number of threads."""

import itertools
import time
from collections.abc import Callable

from moekit._cli import UsageError
from moekit.bench.cpu_moe import autotune, layer
from moekit.bench.cpu_moe.case import Case, Engines
from moekit.bench.cpu_moe.check import Checker
from moekit.bench.cpu_moe.plan import Plan, layer_nbytes
from moekit.bench.harness import ceilings, display
from moekit.bench.harness.machine import cpu_cache_bytes
from moekit.bench.harness.runner import Runner, Unavailable
from moekit.bench.harness.schema import OURS, Record
from moekit.bench.harness.timing import Schedule, measure
from moekit.bench.harness.workload import Workload
from moekit.bench.peers.engine import Setup, Variants
from moekit.kernels.cpu_moe import CpuPool, Tiling, tuning

_SAFE_CACHE_MULTIPLE = 4


class Sweep:
    def __init__(self, plan: Plan, make_pool: Callable[[], CpuPool], runner: Runner) -> None:
        self._plan, self._make_pool, self._runner = plan, make_pool, runner
        pool = make_pool()
        self.threads = pool.threads
        probes = ceilings.cpu_read(pool)
        trial = Schedule(seconds=runner.schedule.seconds / 2, rounds=3)
        timings = measure(ceilings.calls(probes), trial, label="finding the fastest read")
        self._read_probe = min(probes, key=lambda probe: timings[probe].median)

    def run(self, workload: Workload, format: str) -> list[Record]:
        # A new pool, since scratch belongs to the pool and only grows.
        plan, pool = self._plan, self._make_pool()
        threads = plan.threads_for_peers(pool.threads)
        setup = Setup(workload.layers, format, threads, max(plan.token_counts))
        start = time.perf_counter()
        _warn_if_cached(workload, format)
        checker = Checker(workload, format)
        ours = [layer.Layer(setup, pool, isa, plan.max_len, plan.tiles) for isa in plan.isas]
        loaded = [own for engine in ours for own in self._own_engines(engine, workload)]
        loaded += [_load_peer(name, variants, setup) for name, variants in plan.peers.items()]
        probes = [self._read_probe, *(ceilings.cpu_peak(pool, e.isa, format) for e in ours)]
        ready = time.perf_counter()

        records = []
        routings = plan.routings if workload.captured is None else ["real"]
        for tokens, routing in itertools.product(plan.token_counts, routings):
            case = Case(workload, format, pool.threads, routing, tokens, plan.max_len)
            records += case.run(self._runner, loaded, checker, probes)
        if plan.autotune and not any(
            record["status"] == "wrong" and record["implementation"] == OURS for record in records
        ):
            for engine in ours:
                _save_tuning(engine)
        display.note(f"{ready - start:.1f} s to set up, {time.perf_counter() - ready:.1f} s to run")
        return records

    def _own_engines(self, engine: layer.Layer, workload: Workload) -> list[Engines]:
        plan, schedule = self._plan, self._runner.schedule
        settings = {"isa": engine.isa, "max_len": plan.max_len, **plan.tiles}
        loaded = [Engines(OURS, {engine.isa: engine}, settings)]
        if plan.autotune:
            tokens = max(plan.token_counts)
            engine.tiling = autotune.search(engine, workload, tokens, plan.tiles, schedule)
            untuned = {f"{engine.isa} untuned": engine.with_tiling(Tiling(**plan.tiles))}
            loaded.append(Engines(OURS, untuned, {**settings, "tuned": False}))
        return loaded


def _warn_if_cached(workload: Workload, format: str) -> None:
    nbytes, cache = len(workload.layers) * layer_nbytes(workload.shape, format), cpu_cache_bytes()
    if nbytes < _SAFE_CACHE_MULTIPLE * cache:
        display.note(
            f"warning: the layers hold {display.size(nbytes)} and the cache {display.size(cache)}, "
            "so some reads may not come from memory"
        )


def _save_tuning(engine: layer.Layer) -> None:
    try:
        path = tuning.save_tuning(engine.layers[0], engine.tiling)
    except (OSError, ValueError) as error:
        raise UsageError(f"found {engine.tiling}, but cannot save it: {error}") from error
    display.note(f"saved {engine.tiling} in {path}")


def _load_peer(name: str, variants: Callable[[Setup], Variants], setup: Setup) -> Engines:
    try:
        builders = variants(setup)
    except Unavailable as error:
        return Engines(name, {}, unavailable=str(error))
    engines, reasons = {}, []
    for variant, build in builders.items():
        start = time.perf_counter()
        try:
            engines[variant] = build()
            display.note(f"loaded {name} {variant} in {time.perf_counter() - start:.1f} s")
        except (Unavailable, MemoryError) as error:
            reasons.append(f"{variant} {error}")
            display.note(f"leaving out {name} {variant}: {error}")
    return Engines(name, engines, unavailable=reasons[0] if reasons else None)
