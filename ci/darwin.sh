# shellcheck shell=bash
# The tools with which Linux builds for macOS. Source this in the top folder, with `home` as the
# target folder. DARWIN_RUST names a toolchain that has both targets.

darwin_targets=({aarch64,x86_64}-apple-darwin)

has_darwin_targets() {
    local triple
    for triple in "${darwin_targets[@]}"; do
        [[ -d $(rustc --print target-libdir --target "$triple") ]] || return
    done
}

use_darwin_rust() {
    local toolchain=${DARWIN_RUST:-${home:?}/darwin-rust} libraries=("${darwin_targets[@]/#/rust-std-}")
    if [[ -x $toolchain/bin/cargo ]] || ! { has_darwin_targets || timeout 60 rustup target add "${darwin_targets[@]}"; }; then
        export PATH=$toolchain/bin:$PATH CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc
        has_darwin_targets && return
        if ! command -v micromamba >/dev/null; then
            echo "$0: cannot install Rust's targets for macOS; it needs rustup or micromamba" >&2
            exit 1
        fi
        micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge \
            rust=1.96.0 "${libraries[@]/%/=1.96.0}"
        hash -r
    fi
}

# zig has a C compiler, a linker and the system library's symbols for macOS.
use_zig() {
    if [[ ! -x ${home:?}/zig/bin/cargo-zigbuild ]]; then
        python3 -m venv "$home/zig"
        "$home/zig/bin/pip" install --quiet ziglang==0.15.2 cargo-zigbuild==0.24.1
    fi
    PATH=$home/zig/bin:$PATH
}
