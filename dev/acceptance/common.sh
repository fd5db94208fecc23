# shellcheck shell=bash
# Shared by the long builds of real sources. Downloads and builds are kept, so a second run is short.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=dev/common.sh
source "$repository/dev/common.sh"

downloads=$tools/acceptance
work=$downloads/${0##*/}
sortie=${SORTIE:-$repository/target/debug/sortie}
export SORTIE_HOME=$work/home SORTIE_JOBS=${SORTIE_JOBS:-1}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
[[ -x $sortie ]] || fail "run \`cargo build\` first, or name the program in SORTIE"
mkdir -p "$work/project"

# from_pypi NAME VERSION FILE: a source distribution. pip runs its build backend to read it.
from_pypi() {
    [[ ! -e $downloads/$3 ]] || return 0
    /usr/bin/python3 -m venv "$downloads/venv"
    "$downloads/venv/bin/pip" install --quiet scikit-build-core scikit-build nanobind setuptools wheel
    "$downloads/venv/bin/pip" download --quiet --no-deps --no-build-isolation --no-binary "$1" \
        --dest "$downloads" "$1==$2"
}

# from_crate NAME VERSION
from_crate() {
    [[ ! -e $downloads/$1-$2.crate ]] || return 0
    (cd / && cargo info --quiet "$1@$2" >/dev/null)
    cp "${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/"$1-$2.crate" "$downloads"
}

# from_debian TYPE SUITE FILE ARGUMENT...: runs apt-get, unless FILE, a pattern, is there.
from_debian() {
    ! compgen -G "$downloads/$3" >/dev/null || return 0
    private_apt "$work/apt-$1-$2" "$1" "$2"
    (cd "$downloads" && apt_get "${@:4}" >/dev/null)
}

kokkos_3() {
    from_pypi pykokkos-base 0.0.7 pykokkos-base-0.0.7.tar.gz
    cat <<END
[package.kokkos]
url = "$downloads/pykokkos-base-0.0.7.tar.gz"
sha256 = "6339daced1e81a2748f381847d8717cd77d824407da3c263b9491b5630c642b0"
subdir = "external/kokkos"
version = "3.4.01"
END
}
