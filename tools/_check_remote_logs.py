"""Checks the execution logs of tools/remote_test's two builds.

usage: _check_remote_logs.py FIRST.json SECOND.json [REQUIRED_MNEMONIC...]
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TIMING_PROBE = "//tests/tools:timing_probe"


def read_spawns(path: str) -> Iterator[dict[str, Any]]:
    """Bazel writes one JSON object after another, with nothing to separate them."""
    text, decoder = Path(path).read_text(encoding="utf-8").strip(), json.JSONDecoder()
    position = 0
    while position < len(text):
        spawn, position = decoder.raw_decode(text, text.index("{", position))
        yield spawn


def main(first_log: str, second_log: str, *required: str) -> int:
    problems = []
    executed: Counter[str] = Counter()
    for spawn in read_spawns(first_log):
        if spawn["runner"] == "remote":
            executed[spawn["mnemonic"]] += 1
        elif spawn["runner"] != "remote cache hit":  # Two targets may share an action.
            problems.append(f"{spawn['targetLabel']} ran in {spawn['runner']}")
    problems += [f"no {name} action ran remotely" for name in required if name not in executed]

    hits, reruns = 0, {}
    for spawn in read_spawns(second_log):
        if spawn["runner"] == "remote cache hit":
            hits += 1
        elif spawn.get("remoteCacheable"):
            problems.append(f"{spawn['targetLabel']} was not a cache hit")
        else:
            reruns[spawn["targetLabel"]] = spawn["platform"]["properties"]
    if TIMING_PROBE not in reruns:
        problems.append("a timing was served from the cache")
    elif not any(entry["name"] == "min-cores" for entry in reruns[TIMING_PROBE]):
        problems.append("a test that needs several cores did not ask for them")

    print("ran remotely:", ", ".join(f"{n} {name}" for name, n in sorted(executed.items())))
    print(f"fresh output base: {hits} cache hits; run again: {', '.join(reruns)}")
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
