#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server that the tests start, and Compose, which checks compose.yaml with no engine.
set -euo pipefail

seaweedfs_version=4.18
compose_version=5.5.1
target="$PWD/.cache/s3"
stamp="$target/installed-$seaweedfs_version-$compose_version"

if [ ! -e "$stamp" ]; then
    rm -rf "$target"
    micromamba create --yes --quiet --prefix "$target/env" --channel conda-forge \
        "seaweedfs=$seaweedfs_version" "docker-compose=$compose_version"
    touch "$stamp"
fi

mkdir -p .cache/bin
ln -sf "$target/env/bin/weed" .cache/bin/
ln -sf "$(find "$target/env" -name docker-compose -type f | head -n 1)" .cache/bin/docker-compose
