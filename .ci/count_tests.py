"""Prints 'N passed, N failed, N skipped' from Bazel's build events and the JUnit files they name.

usage: count_tests.py FOLDER [FAILED_STEP...], where FOLDER holds a STEP.events for each test step.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_cases(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
        else:
            counts["passed" if case.find("skipped") is None else "skipped"] += 1
    return counts


def count_target(result: dict[str, Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for output in result.get("testActionOutput", []):
        if output["name"] == "test.xml":
            counts += count_cases(Path(unquote(urlparse(output["uri"]).path)))
    # A process can crash or time out after writing a clean report.
    if result.get("status") != "PASSED":
        counts["failed"] = max(counts["failed"], 1)
    return counts


def count_event(event: dict[str, Any]) -> Counter[str]:
    if "testResult" in event:
        return count_target(event["testResult"])
    # A whole target that this machine cannot run, such as a GPU's, counts as one skipped test.
    skipped = event.get("aborted", {}).get("reason") == "SKIPPED"
    is_test = skipped and event["id"].get("targetCompleted", {}).get("label", "").startswith(
        "//tests/"
    )
    return Counter(skipped=int(is_test))


def main(folder: str, *failed_steps: str) -> int:
    steps: dict[str, Counter[str]] = {}
    for path in Path(folder).glob("*.events"):
        events = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        steps[path.stem] = sum(map(count_event, events), Counter())
    # A step that failed with no failing test, such as a build or a linter, is one failure.
    for step in failed_steps:
        counts = steps.setdefault(step, Counter())
        counts["failed"] = max(counts["failed"], 1)
    total = sum(steps.values(), Counter())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
