#!/bin/bash
# What every scenario may use, then the scenario itself. Any command that fails, fails the test.
# Usage: scenario.sh TOPIC NAME
set -Eeuo pipefail
trap 'echo "failed at ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR

fail() {
    echo "$* (at line ${BASH_LINENO[-3]})" >&2
    exit 1
}

# same ACTUAL EXPECTED
same() {
    [[ $1 == "$2" ]] || fail "got '$1', expected '$2'"
}

# contains TEXT PART...
contains() {
    local part
    for part in "${@:2}"; do
        [[ $1 == *"$part"* ]] || fail "no '$part' in '$1'"
    done
}

# exits STATUS COMMAND...: what the command wrote to stderr is left in /tmp/home/stderr.
exits() {
    local status=0
    "${@:2}" 2>/tmp/home/stderr || status=$?
    [[ $status == "$1" ]] || fail "'${*:2}' gave $status, expected $1: $(</tmp/home/stderr)"
}

# said PART...: the command last given to `exits` wrote each part to stderr.
said() {
    contains "$(</tmp/home/stderr)" "$@"
}

eventually() {
    for _ in {1..500}; do
        if "$@"; then return; fi
        sleep 0.02
    done
    fail "never true: $*"
}

# The type of what is mounted on a folder, or nothing.
type_of() {
    findmnt --noheadings --output FSTYPE --mountpoint "$PWD/$1" || true
}

is_mounted() {
    [[ $(type_of "$1") ]]
}

has_exited() {
    [[ ! -e /proc/$1 ]] || grep -qs '^State:.Z' "/proc/$1/status"
}

# status_of MOUNTPOINT JQ-FILTER
status_of() {
    plyfs status "$1" --json | jq --raw-output --compact-output "$2"
}

# Names, types, modes, link targets and contents under a folder.
tree_of() (
    cd "$1"
    find . -printf '%p %y %m %l\n' | sort
    find . -type f -print0 | sort -z | xargs -0r sha256sum
)

as_user() {
    setpriv --reuid "$PLAIN_UID" --regid "$PLAIN_UID" --clear-groups "$@"
}

# Makes /dev/fuse as useless as it is in a container that was not given it.
break_fuse() {
    mount --bind /dev/fuse /dev/fuse
    mount -o remount,bind,nodev /dev/fuse
}

mkdir -p top base/dir merged
echo top >top/both
echo base >base/both
echo deep >base/dir/file

# shellcheck source=/dev/null
. "/tmp/tests/scenarios/$1.sh"
"test_$2"
