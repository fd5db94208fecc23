# shellcheck shell=bash
# Shared by the scripts in dev/.

# What dev/install unpacks. It lies outside the checkout, so a fresh clone finds it again.
tools=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/sortie-dev

fail() {
    echo "dev/${0##*/}: $*" >&2
    exit 2
}
