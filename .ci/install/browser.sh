#!/usr/bin/env bash
# Installs Chromium, and the MCP Apps host bridge as one script, for the tests in tests/interop/viewer/.
set -euo pipefail

apps_version=2.2.0
esbuild_version=0.25.12
axe_version=4.10.3
target="$PWD/.cache/browser"
stamp="$target/installed-$apps_version-$esbuild_version-$axe_version"

if ! command -v chromium >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get -qq -o DPkg::Lock::Timeout=300 update
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
        chromium fonts-inter fonts-dejavu-core >/dev/null
fi

if [ ! -e "$stamp" ]; then
    mkdir -p "$target"
    npm install --prefix "$target" --no-package-lock --no-audit --no-fund --silent \
        "@modelcontextprotocol/ext-apps@$apps_version" "esbuild@$esbuild_version" "axe-core@$axe_version"
    (
        cd "$target"
        echo 'export * from "@modelcontextprotocol/ext-apps/app-bridge";' |
            node_modules/.bin/esbuild --bundle --global-name=McpApps --log-level=warning --outfile=bridge.js
    )
    touch "$stamp"
fi
