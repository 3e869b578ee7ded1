# Sourced after require.sh, by scripts that build for Arm on another kind of machine.

ARM_TARGET=aarch64-unknown-linux-gnu
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

# cargo_arm COMMAND ARGUMENT...: runs Cargo for Arm, in target/arm, after installing what that needs.
cargo_arm() (
    require "a C compiler for Arm" gcc-aarch64-linux-gnu gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
    require "Arm's C library" libc6-dev-arm64-cross sysroot-aarch64-glibc test -f $QEMU_LD_PREFIX/include/stdio.h
    require QEMU qemu-user qemu-user command -v qemu-aarch64
    export CARGO_TARGET_DIR=$PWD/target/arm
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max"

    # The tests under QEMU hardly run these, so optimising them would take longer than it saves.
    local crate
    for crate in fast_image_resize jitllm-{convert,image,journal,worker} naga; do
        set -- "$1" --config "profile.dev.package.$crate.opt-level=0" "${@:2}"
    done

    local toolchain=$PWD/target/rust-with-source
    if [ ! -d "$toolchain/lib/rustlib/src" ]; then
        if [ -d "$(rustc --print target-libdir --target $ARM_TARGET)" ] || rustup target add $ARM_TARGET 2>/dev/null; then
            exec cargo "$1" --locked --target $ARM_TARGET "${@:2}"
        fi
        if ! command -v micromamba >/dev/null; then
            echo "this needs Rust's library for Arm; run 'rustup target add $ARM_TARGET', or install micromamba" >&2
            exit 1
        fi
        echo "rustup cannot fetch the library for Arm, so it is built from conda-forge's source" >&2
        local version
        version=$(rustc --version | cut -d ' ' -f 2)
        micromamba create -y -q -p "$toolchain" -c conda-forge --no-deps \
            {rust,rust-src,"rust-std-$(rustc --print host-tuple)"}="$version" >&2
    fi
    PATH=$toolchain/bin:$PATH RUSTC_BOOTSTRAP=1 exec cargo "$1" --locked --target $ARM_TARGET -Zbuild-std \
        --config 'profile.dev.package.core.opt-level=2' "${@:2}"
)
