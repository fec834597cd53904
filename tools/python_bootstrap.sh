#!/usr/bin/env bash
# The template of every py_binary and py_test. Bazel's own also puts the workspace root on
# sys.path, where transformers would mistake our kernels/ for Hugging Face's `kernels`.
set -euo pipefail

if [[ -d "$0.runfiles" ]]; then
  runfiles="$0.runfiles"
else
  runfiles="${RUNFILES_DIR:-${0%.runfiles/*}.runfiles}"
fi
runfiles="$(cd "$runfiles" && pwd -P)"

module="%main%"
module="${module%.py}"
export RUNFILES_DIR="$runfiles" PYTHONPATH="$runfiles" PYTHONSAFEPATH=1
exec "%python_binary%" -m "${module//\//.}" "$@"
