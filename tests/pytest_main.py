"""The entry point of every moekit_pytest target."""

import os
import sys

import pytest

if __name__ == "__main__":
    arguments = ["--config-file=pyproject.toml", "--rootdir=.", "-p", "no:cacheprovider"]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        arguments.append(f"--junitxml={report}")
    if selection := os.environ.get("TESTBRIDGE_TEST_ONLY"):  # Bazel's --test_filter
        arguments += ["-k", selection]
    sys.exit(pytest.main(arguments + sys.argv[1:]))
