#!/usr/bin/env bash
# Installs the named Debian or Homebrew packages that are missing, or prints the command where it may not.
set -euo pipefail

if [[ $(uname) == Darwin ]] && command -v brew > /dev/null; then
  for package in "$@"; do
    brew list --versions "$package" > /dev/null || brew install "$package"
  done
  exit 0
fi

if ! command -v dpkg-query > /dev/null; then
  echo "This system has neither apt nor Homebrew, so make sure that you have the equivalents of: $*"
  exit 0
fi

missing=()
for package in "$@"; do
  if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) != installed ]]; then
    missing+=("$package")
  fi
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! sudo -n true 2> /dev/null; then
    echo "Some system packages are missing. Install them, then run make again:" >&2
    echo "  sudo apt-get update && sudo apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
echo "Installing the missing Debian packages: ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" > /dev/null
