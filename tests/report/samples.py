"""Records for the report's tests."""

import json

from moekit.tools.report.result import Result


def record(median_us=100.0, tokens=1, **changes):
    return {
        "schema_version": 1,
        "benchmark": "cpu_moe",
        "case": {"quant_mode": "int8", "tokens": tokens},
        "implementation": "moekit",
        "settings": {},
        "status": "ok",
        "median_us": median_us,
        "noise": 0.005,
        "bytes": 1e6,
        "operations": 2e6 * tokens,
        "error": 0.02,
        "ceilings": {"read_GBs": 20.0, "peak_avx2_TOPS": 0.5},
        "cpu_model": "Zen",
        "cpu_core_count": 2,
        **changes,
    }


def result(*arguments, **changes):
    return Result.of(record(*arguments, **changes))


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def ktransformers(qlen=2048, **changes):
    return {
        "quant_mode": "int8",
        "time_per_iteration_us": 500_000.0,
        "bandwidth_GBs": 1443.1,
        "timestamp": "2025-11-02 10:00:00",
        "test_parameters": {
            "expert_num": 256,
            "hidden_size": 7168,
            "intermediate_size": 2048,
            "num_experts_per_tok": 8,
            "qlen": qlen,
            "CPUInfer_parameter": 14,
        },
        "commit": None,
        "error": "git is not installed",
        **changes,
    }
