# Sourced by scripts that set up a fresh machine.

# require WHAT DEBIAN_PACKAGE FEDORA_PACKAGE CHECK...: installs the package unless CHECK succeeds.
require() {
    local what=$1 debian=$2 fedora=$3 as_root=()
    shift 3
    "$@" >/dev/null 2>&1 && return
    echo "installing $what" >&2
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    if command -v apt-get >/dev/null; then
        "${as_root[@]}" apt-get update -qq
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$debian"
    elif command -v dnf >/dev/null; then
        "${as_root[@]}" dnf install -y -q "$fedora"
    else
        echo "this needs $what; install it, and run this again" >&2
        exit 1
    fi
}

require_cargo() {
    # rustup adds its folder to PATH only in login shells.
    command -v cargo >/dev/null || PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
    if ! command -v cargo >/dev/null; then
        echo "this needs a Rust toolchain; install one from https://rustup.rs" >&2
        exit 1
    fi
}

# require_python_packages FOLDER REQUIREMENTS: keeps a virtual environment with just these packages.
require_python_packages() {
    cmp -s "$2" "$1/requirements.txt" && "$1/bin/python" -c "" 2>/dev/null && return
    require "Python with venv" python3-venv python3 python3 -c "import ensurepip"
    python3 -m venv --clear "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
    cp "$2" "$1/requirements.txt"
}
