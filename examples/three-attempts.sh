#!/bin/bash
# Tries several ways to change the current folder at once, each in a fork of one workspace, and
# applies the first whose tests pass. Nothing else reaches the real files.
#
# Usage: three-attempts.sh TESTS ATTEMPT...     (each is a shell command)
#   three-attempts.sh 'make test' 'agent "fix the parser"' 'agent "rewrite it"' 'git revert HEAD'
#
# $SETUP, such as `npm ci`, runs once before the forks, which share what it installs.
set -euo pipefail

(($# >= 2)) || { echo "usage: ${0##*/} TESTS ATTEMPT..." >&2 && exit 2; }
tests=$1 start=attempts-$$
shift

made=("$start") attempts=()
trap 'wait; plyfs workspace remove --force "${made[@]}"' EXIT
plyfs run -W "$start" -- sh -c "${SETUP:-true}"

for attempt; do
    fork=$start-${#made[@]}
    plyfs workspace fork "$start" "$fork"
    made+=("$fork")
    plyfs run -W "$fork" -- sh -c "$attempt" &
    attempts+=($!)
done

for number in "${!attempts[@]}"; do
    fork=${made[number + 1]}
    if wait "${attempts[number]}" && plyfs workspace fork "$fork" "$fork-tests"; then
        # In a fork of their own, the tests leave nothing behind to apply.
        made+=("$fork-tests")
        plyfs run -W "$fork-tests" -- sh -c "$tests" || continue
        echo "attempt $((number + 1)) passes" >&2
        # If this fails, the workspaces stay.
        trap - EXIT
        wait
        plyfs apply -W "$fork" -- .
        exec plyfs workspace remove --force "${made[@]}"
    fi
done
echo "no attempt passes" >&2
exit 1
