# shellcheck shell=bash
# Shared by the scripts in dev/.

# What dev/install unpacks. It lies outside the checkout, so a fresh clone finds it again.
# shellcheck disable=SC2034
tools=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/sortie-dev

fail() {
    echo "dev/${0##*/}: $*" >&2
    exit 2
}

debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(REPO_URI)' |
        awk '/\/debian\/?$/ && !found++' | grep . || fail "apt's sources name no Debian mirror"
}

# private_apt DIR TYPE SUITE: makes `apt_get` see only that Debian suite (TYPE is deb or deb-src),
# from the mirror that this machine uses. Its state is in DIR, so it needs no root and installs nothing.
private_apt() {
    local dir=$1 mirror
    mirror=$(debian_mirror)
    mkdir -p "$dir"/{lists,cache/archives}/partial "$dir/parts"
    touch "$dir/status"
    echo "$2 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $3 main" >"$dir/sources.list"
    apt_options=(-qq -o "Dir::Etc::SourceList=$dir/sources.list" -o "Dir::Etc::SourceParts=$dir/parts"
        -o "Dir::State::Lists=$dir/lists" -o "Dir::State::status=$dir/status" -o "Dir::Cache=$dir/cache"
        -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none
        -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false)
    apt_get update --error-on=any
}

apt_get() {
    apt-get "${apt_options[@]}" "$@"
}

# tool NAME INSTALLER ARGUMENT...: has INSTALLER fill $tools/NAME, unless the same words did before.
tool() {
    local folder=$tools/$1 stamp=$tools/$1.installed
    if [[ -d $folder && -e $stamp && $(<"$stamp") == "$*" ]]; then return; fi
    echo "Installing $1 in $tools" >&2
    rm -rf "$folder" "$stamp"
    "$2" "$folder" "${@:3}"
    echo "$*" >"$stamp"
}

# from_pip FOLDER REQUIREMENT...
from_pip() {
    /usr/bin/python3 -m venv "$1"
    "$1/bin/pip" install --quiet "${@:2}"
}

# from_conda FOLDER PACKAGE...
from_conda() {
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}
