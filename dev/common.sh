# shellcheck shell=bash
# Shared by the scripts in dev/.

# What dev/install unpacks. It lies outside the checkout, so a fresh clone finds it again.
# shellcheck disable=SC2034
tools=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/sortie-dev

fail() {
    echo "dev/${0##*/}: $*" >&2
    exit 2
}

# private_apt DIR TYPE SUITE: makes `apt_get` see only that Debian suite (TYPE is deb or deb-src),
# from the mirror that this machine uses. Its state is in DIR, so it needs no root and installs nothing.
private_apt() {
    local dir=$1 mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
        awk '/\/debian\/?$/ && !found++')
    [[ -n $mirror ]] || fail "apt's sources name no Debian mirror"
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
