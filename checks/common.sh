# shellcheck shell=bash disable=SC2034 # the scripts that read this file use its variables
# Shared by the checks. They run from the repository's root.

# The exit status of a check that lacks something that it needs.
CANNOT_RUN=77
GRANITE=ibm-granite/granite-3.1-1b-a400m-instruct
MINIMUM_RUST=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
TARGETS=(aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-pc-windows-msvc)
FOR_ARM=(--target aarch64-unknown-linux-gnu)
QEMU_ARM=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu)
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

step() {
    printf '\n== %s (%d s in)\n' "$*" "$SECONDS"
    "$@"
}

read_strictness() {
    [[ $* == "" || $* == --strict ]] || fail "the only option is --strict"
    strict=$* skipped=()
}

# judge STATUS CHECK: a check that cannot run is only noted, unless the run is strict.
judge() {
    if [[ $1 == "$CANNOT_RUN" && -z $strict ]]; then
        skipped+=("$2")
    elif [[ $1 != 0 ]]; then
        fail "$2 ended with status $1"
    fi
}

extra() {
    local status=0
    step "$@" || status=$?
    judge $status "$*"
}

# Runs these checks, each with its arguments, at the same time. Their reports follow one another.
extras_together() {
    local checks=("$@") jobs=() statuses=() index
    make_work_folder
    for index in "${!checks[@]}"; do
        # A job in the background would otherwise ignore Ctrl-C.
        (trap - INT && exec ${checks[index]}) >"$work/$index" 2>&1 &
        jobs+=($!)
    done
    for index in "${!checks[@]}"; do
        statuses[index]=0
        wait "${jobs[index]}" || statuses[index]=$?
        printf '\n== %s (ended by %d s in)\n' "${checks[index]}" "$SECONDS"
        cat "$work/$index"
    done
    for index in "${!checks[@]}"; do judge "${statuses[index]}" "${checks[index]}"; done
}

summarize() {
    printf '\nDone in %d s. Extras that could NOT run in full: %s\n' "$SECONDS" "${skipped[*]:-none}"
}

# Sets `model` to the given file, or else to the Granite that checks/real-models leaves behind.
find_granite() {
    model=${1:-$cache/granite.gguf}
    [[ -f $model ]] || cannot_run "there is no $model: run checks/real-models first"
}

# The path of the kernels' property tests that this cargo command builds.
property_tests() {
    "$@" --locked -p nibmul-kernels --test properties --no-run --message-format json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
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

# From here on, `python3` is one that has these packages.
use_python() {
    [[ -x $cache/venv/bin/python ]] || python3 -m venv "$cache/venv"
    PATH=$cache/venv/bin:$PATH
    if (($#)); then pip install --quiet "$@"; fi
}

# Puts conda-forge's build of our minimum Rust in $cache/rust, with every target that we check.
install_conda_rust() {
    local packages=(rust "${TARGETS[@]/#/rust-std-}")
    need micromamba
    micromamba create -qy -p "$cache/rust" -c conda-forge "${packages[@]/%/=$MINIMUM_RUST}" >/dev/null ||
        cannot_run "neither rustup nor conda-forge gave $1"
}

# Sets `cross` to a cargo with the standard library of every target that we check.
find_cross_cargo() {
    cross=(env CARGO_TARGET_DIR="$PWD/target/cross" CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc)
    if [[ ! -x $cache/rust/bin/cargo ]]; then
        if timeout 120 rustup target add "${TARGETS[@]}" >/dev/null 2>&1; then
            cross+=(cargo)
            return
        fi
        install_conda_rust "the other targets' standard libraries"
    fi
    cross+=(PATH="$cache/rust/bin:$PATH" cargo)
}

# From here on, `cargo` is that of our minimum Rust.
use_minimum_rust() {
    if [[ -x $cache/rust/bin/cargo ]]; then
        PATH=$cache/rust/bin:$PATH
    elif timeout 300 rustup toolchain install "$MINIMUM_RUST" --profile minimal --no-self-update >/dev/null 2>&1; then
        export RUSTUP_TOOLCHAIN=$MINIMUM_RUST
    else
        install_conda_rust "Rust $MINIMUM_RUST"
        PATH=$cache/rust/bin:$PATH
    fi
    [[ $(rustc --version) == "rustc $MINIMUM_RUST "* ]] ||
        cannot_run "$(type -P rustc) is not Rust $MINIMUM_RUST"
}
