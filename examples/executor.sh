#!/bin/bash
# A remote executor's loop: one mounted workspace serves action after action, and no action can
# change the cache that its inputs are linked from.
set -euo pipefail

cd "$(mktemp -d)"
home=$PWD
trap 'rm -rf "$home"' EXIT
mkdir cache inputs workspace
plyfs mount --backend fuse --lower inputs --upper changes workspace
trap 'plyfs unmount workspace && rm -rf "$home"' EXIT

# stage NAME TEXT: puts a file in the cache, under its digest, and links it into the workspace.
stage() {
    local digest
    digest=$(sha256sum <<<"$2" | cut -d ' ' -f 1)
    [[ -e cache/$digest ]] || cat <<<"$2" >"cache/$digest"
    mkdir -p "$(dirname "inputs/$1")"
    [[ cache/$digest -ef inputs/$1 ]] || ln -f "cache/$digest" "inputs/$1"
    plyfs refresh workspace
}

# action COMMAND: runs it, lists what it wrote, and makes that the next action's input.
action() {
    (cd workspace && sh -c "$1")
    plyfs apply workspace
}

stage greeting hello
action 'tr a-z A-Z <greeting >loud && echo spoilt >greeting'
stage name WORLD
action 'paste -d " " loud name >result && rm loud name'

(cd cache && for file in *; do echo "$file  $file"; done | sha256sum --check --quiet)
cat inputs/result
