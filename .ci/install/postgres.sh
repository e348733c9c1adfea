#!/usr/bin/env bash
# Installs Debian's PostgreSQL. Tests start servers of their own, as a user who may not be able to read this folder.
set -euo pipefail

newest() { find /usr/lib/postgresql -name initdb 2>/dev/null | sort -V | tail -n 1; }

if [ -z "$(newest)" ]; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends postgresql
fi

mkdir -p .cache/bin
ln -sf "$(dirname "$(newest)")"/{initdb,postgres} .cache/bin/
