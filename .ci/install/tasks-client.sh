#!/usr/bin/env bash
# Installs the official client of the MCP Tasks extension, for tests/interop/test_tasks_client.py.
set -euo pipefail

tasks=0.2.2
client=2.6.0
target="$PWD/.cache/tasks-client"
stamp="$target/installed-$tasks-$client"

if [ ! -e "$stamp" ]; then
    mkdir -p "$target"
    npm install --prefix "$target" --no-package-lock --no-audit --no-fund --silent \
        "@modelcontextprotocol/ext-tasks@$tasks" "@modelcontextprotocol/client@$client"
    touch "$stamp"
fi

# Runs the module on its standard input where those packages can be imported.
mkdir -p .cache/bin
printf '#!/bin/sh\ncd "%s" && exec node --input-type=module - "$@"\n' "$target" >.cache/bin/node-with-tasks
chmod +x .cache/bin/node-with-tasks
