# shellcheck shell=sh disable=SC2154
# Sourced by the other scripts, which set `root` first. No Python starts here unless there is something to install.

# install_once EXTRA: makes sure that .venv holds the project with that extra, as the project's files now describe it.
install_once() {
    stamp_text="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"
    stamp_file="$root/.venv/installed-$1"
    if [ -x "$root/.venv/bin/python" ] && [ -x "$root/.venv/bin/roma-mcp" ] && [ -f "$stamp_file" ] &&
        IFS= read -r stamp_found <"$stamp_file" && [ "$stamp_found" = "$stamp_text" ]; then
        return
    fi
    # Standard input and output may be a host's connection to the server.
    (cd "$root" && with_python scripts/install_venv.py "$1" "$stamp_text") </dev/null >&2
}

with_python() {
    # Hosts start servers with a short PATH.
    PATH="$PATH:${HOME:-}/.local/bin:/opt/homebrew/bin:/usr/local/bin"
    for python in python3 python python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            exec "$python" "$@"
        fi
    done
    if uv --version >/dev/null 2>&1; then
        exec uv run --no-project --isolated --python '>=3.11' python "$@"
    fi
    echo "roma-mcp needs Python 3.11 or later, or uv, and found neither on PATH. Install one of them."
    exit 1
}
