# shellcheck shell=bash disable=SC2034 # the scripts that read this file use its variables
# Shared by the checks. They run from the repository's root.

# The exit status of a check that lacks something that it needs.
CANNOT_RUN=77
GRANITE=ibm-granite/granite-3.1-1b-a400m-instruct
cache=${XDG_CACHE_HOME:-$HOME/.cache}/nibmul-checks
nibmul=$PWD/target/release/nibmul
mkdir -p "$cache"

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

cannot_run() {
    echo "CANNOT RUN: $*" >&2
    exit $CANNOT_RUN
}

need() {
    local program
    for program; do type -P "$program" >/dev/null || cannot_run "$program is not installed"; done
}

# On disk rather than in /tmp, which may be memory and then always counts as cached.
make_work_folder() {
    work=$(mktemp -d "$cache/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
}

install_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    if [[ $EUID == 0 ]] && type -P apt-get >/dev/null; then
        apt-get update -qq && apt-get install -qq -y --no-install-recommends "$@" >/dev/null
    else
        echo "not root on Debian, so these must be installed by hand: $*" >&2
    fi
}

# Sets `cross` to a cargo with the standard library of every target that we check: rustup's if it
# has them, or else conda-forge's build of our minimum Rust version.
find_cross_cargo() {
    local targets=(aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-pc-windows-msvc) packages
    cross=(env CARGO_TARGET_DIR="$PWD/target/cross" CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc)
    if [[ ! -x $cache/rust/bin/cargo ]]; then
        if timeout 120 rustup target add "${targets[@]}" >/dev/null 2>&1; then
            cross+=(cargo)
            return
        fi
        need micromamba
        packages=(rust "${targets[@]/#/rust-std-}")
        micromamba create -qy -p "$cache/rust" -c conda-forge "${packages[@]/%/=1.94.0}" >/dev/null ||
            cannot_run "neither rustup nor conda-forge gave the other targets' standard libraries"
    fi
    cross+=(PATH="$cache/rust/bin:$PATH" cargo)
}
