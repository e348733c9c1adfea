#!/usr/bin/env bash
# Installs the conformance suite, the Inspector, mcpb and version 1 of the Python SDK, for tests/interop/.
set -euo pipefail

node=22.22.3 # The conformance suite crashes on Node.js 20.
conformance=0.2.0-alpha.12
inspector=2.12.0
mcpb=2.1.2
sdk=1.30.0
target="$PWD/.cache/mcp-clients"
stamp="$target/installed-$node-$conformance-$inspector-$mcpb-$sdk"

if [ ! -e "$stamp" ]; then
    rm -rf "$target"
    mkdir -p "$target"
    micromamba create --yes --quiet --prefix "$target/node" --channel conda-forge "nodejs=$node"
    PATH="$target/node/bin:$PATH" npm install --prefix "$target" --no-package-lock --no-audit --no-fund --loglevel error \
        "@modelcontextprotocol/conformance@$conformance" \
        "@modelcontextprotocol/inspector@$inspector" \
        "@anthropic-ai/mcpb@$mcpb"
    uv venv --quiet "$target/venv"
    uv pip install --quiet --compile-bytecode --python "$target/venv/bin/python" "mcp==$sdk"
    touch "$stamp"
fi

# Wrappers, not links: each program needs its own Node.js or virtual environment, and no other test should get those.
wrap() {
    printf '#!/bin/sh\nPATH="%s:$PATH" exec "%s" "$@"\n' "$target/node/bin" "$target/$2" >".cache/bin/$1"
    chmod +x ".cache/bin/$1"
}
mkdir -p .cache/bin
wrap mcp-conformance node_modules/.bin/conformance
wrap mcp-inspector node_modules/.bin/mcp-inspector
wrap mcpb node_modules/.bin/mcpb
wrap python-with-mcp1 venv/bin/python
