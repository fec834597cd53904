"""Reads files of JSON lines, however an editor, a shell or a killed writer left them."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moekit._cli import UsageError
from moekit.tools.report import ktransformers
from moekit.tools.report.result import BadRecord, Result

# Not str.splitlines, which also splits at characters that JSON allows inside a string.
_LINE_END = re.compile(r"\r*\n|\r")
# Joining files leaves byte order marks in the middle, and a crash can leave zeros.
_PADDING = " \t\ufeff\0\x1a"


def read(path: Path, warn: Callable[[str], None]) -> list[Result]:
    results = []
    for place, record in _records(path, warn):
        try:
            if not isinstance(record, dict):
                raise BadRecord("it is not a JSON object")
            # JSON can spell half a surrogate pair, which nothing can print or draw.
            record = json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace"))
            if "schema_version" not in record:
                record = ktransformers.convert(record)
            results.append(Result.of(record))
        except BadRecord as error:
            raise UsageError(f"{place}: cannot use this record: {error}") from error
    if not results:
        raise UsageError(f"{path} holds no benchmark records")
    return results


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    # Windows PowerShell redirects output as UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _records(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    text = _text(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        pass
    else:  # One record, perhaps indented, or the array that `jq -s` makes.
        for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield f"{path}, record {number}", record
        return
    for number, line in enumerate(_LINE_END.split(text), 1):
        if not (line := line.strip(_PADDING)):
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            if not line.startswith("{"):
                raise UsageError(f"{place} is not JSON; each line must be one record") from error
            # Not only the last line: a later run appends after the half that a killed one left.
            warn(f"{place} is cut off or damaged, and was left out")
        else:
            yield place, record
