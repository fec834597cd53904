# shellcheck shell=bash
# Sourced by the scripts that install things into the user's cache, which all clones share.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
cache="${XDG_CACHE_HOME:-$HOME/.cache}/moekit"

say() { echo "moekit: $*" >&2; }

die() {
  say "error: $*"
  exit 2
}

# install_once DIR COMMAND...: runs `COMMAND... DIR` unless an earlier run finished. Venvs and conda
# prefixes cannot be moved into place, so a marker says that DIR is whole and a lock guards it.
install_once() {
  local directory="$1"
  shift
  [[ -e "$directory/.complete" ]] && return
  mkdir -p "$(dirname "$directory")"
  (
    flock -n 9 || { say "waiting for another process to set up $directory" && flock 9; }
    [[ -e "$directory/.complete" ]] && exit
    rm -rf "$directory"
    "$@" "$directory" >&2 </dev/null && touch "$directory/.complete"
  ) 9>"$directory.lock"
}

# conda_install SPEC DIR: makes a conda-forge environment; fails if no conda client is installed.
conda_install() {
  local client
  for client in micromamba mamba conda; do
    command -v "$client" >/dev/null || continue
    say "installing $1 from conda-forge into $2"
    "$client" create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "$1" &&
      return
    rm -rf "$2"
  done
  return 1
}
