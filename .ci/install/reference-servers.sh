#!/usr/bin/env bash
# Installs the MCP reference servers that tests/interop/test_reference_servers.py uses.
set -euo pipefail

node_version=2026.8.31
python_version=2026.10.19
target="$PWD/.cache/reference-servers"
stamp="$target/installed-$node_version-$python_version"

if [ ! -e "$stamp" ]; then
    mkdir -p "$target"
    npm install --prefix "$target" --no-package-lock --no-audit --no-fund --silent \
        "@modelcontextprotocol/server-everything@$node_version" \
        "@modelcontextprotocol/server-filesystem@$node_version" \
        "@modelcontextprotocol/server-memory@$node_version"
    uv venv --quiet --allow-existing "$target/venv"
    uv pip install --quiet --compile-bytecode --python "$target/venv/bin/python" \
        "mcp-server-git==$python_version" "mcp-server-time==$python_version"
    touch "$stamp"
fi

mkdir -p .cache/bin
ln -sf "$target"/node_modules/.bin/mcp-server-{everything,filesystem,memory} "$target"/venv/bin/mcp-server-{git,time} .cache/bin/
