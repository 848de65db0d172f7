#!/usr/bin/env bash
# Checks that the schema has only grown since each commit that changed it.
set -euo pipefail

flatc=$1
schema=schema/program.fbs
earlier=$(mktemp -d)
trap 'rm -r "$earlier"' EXIT

for commit in $(git log --format=%h -- "$schema"); do
  git show "$commit:$schema" > "$earlier/$commit.fbs"
  if ! "$flatc" --conform "$earlier/$commit.fbs" "$schema"; then
    echo "$schema cannot read the files that commit $commit wrote" >&2
    exit 1
  fi
  echo "$schema conforms to commit $commit"
done
