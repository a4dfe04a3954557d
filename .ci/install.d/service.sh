#!/usr/bin/env bash
# Slurm, PostgreSQL and Compose, for the tests of cluster jobs and of docker/.
# The tests start private instances of the servers on loopback, so the packages' own services stay off.
set -euo pipefail

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "Not root on Debian: the tests that need Slurm, PostgreSQL or Compose may be skipped." >&2
  exit 0
fi

missing=()
for package in slurm-wlm munge postgresql; do
  dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  if [ ! -e /usr/sbin/policy-rc.d ]; then
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
fi

# Debian 12's Compose predates the file format that docker/compose.yaml uses.
if ! command -v docker-compose >/dev/null && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix /opt/stability-compose --channel conda-forge docker-compose
  ln -sf /opt/stability-compose/bin/docker-compose /usr/local/bin/docker-compose
fi
