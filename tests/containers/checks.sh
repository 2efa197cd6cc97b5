#!/bin/bash
# The checks of ./run. A `use_*` function drives podman as a user would and prints what came of it;
# that must equal what it prints with the vfs driver, which copies folders and mounts no overlay.
set -Eeuo pipefail
shopt -s inherit_errexit
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
# shellcheck source=/dev/null
. /tmp/tests/store.sh

# A container's command, after a check that its root is served by the store's driver.
# shellcheck disable=SC2016 # the container's shell expands it
on_right_root=(sh -ec 'findmnt --noheadings --output FSTYPE / | grep -Fx -f /mnt/root-type >/dev/null ||
    { echo "the root is not $(cat /mnt/root-type):" "$(findmnt /)" >&2; exit 1; }; exec "$@"' -)
options=(--pull never --volume /tmp/inside:/mnt:ro)

enter() {
    use_store "$@"
    # shellcheck disable=SC2154 # use_store sets it
    echo "$root_type" >/tmp/inside/root-type
}

# run_in IMAGE 'PODMAN-OPTIONS' COMMAND...
run_in() {
    local extra
    read -ra extra <<<"$2"
    podman run "${options[@]}" "${extra[@]}" "$1" "${on_right_root[@]}" "${@:3}"
}

# Prints an image's tree as its own store shows it, and as its layers give it on another machine.
print_image() (
    run_in "$1" --rm /mnt/tree
    rm -f /tmp/saved.tar
    podman save --quiet --output /tmp/saved.tar "$1"
    use_store receiver native
    podman load --quiet --input /tmp/saved.tar >/dev/null
    podman run --rm --pull never --volume /tmp/inside:/mnt:ro "$1" /mnt/tree
)

print_commit() {
    podman commit --quiet "$1" committed >/dev/null
    print_image committed
}

use_build() {
    load_image debian
    build_image >&2
    print_image built
}

use_run_diff_commit() {
    load_image python
    run_in python '--name changed' /mnt/session
    podman diff changed | sort
    print_commit changed
}

use_read_only() {
    load_image python
    run_in python '--rm --read-only' sh -ec '/mnt/tree /opt; if touch /opt/new 2>&1; then exit 1; fi'
}

use_uidmap() {
    load_image python
    run_in python '--name mapped --uidmap 0:1:5000 --gidmap 0:2:5000' /mnt/session
    print_commit mapped
}

use_overlay_volume() {
    local volume=$HOME/volume
    load_image python
    mkdir -p "$volume/folder"
    echo old | tee "$volume"/{changed,deleted} >"$volume/folder/file"
    # shellcheck disable=SC2016 # the container's shell expands it
    run_in python "--rm --volume $volume:/srv:O" sh -ec '
        cd /srv
        test "$(cat /mnt/root-type)" != fuse.plyfs || findmnt --types fuse.plyfs /srv >/dev/null
        echo new | tee added >>changed
        rm -r deleted folder
        mkdir folder
        /mnt/tree /srv'
    (cd "$volume" && grep -r . | sort)
}

# use_switch [COMMAND...]: COMMAND runs while the container is stopped.
use_switch() {
    load_image python
    run_in python '--name kept' /mnt/session
    "$@"
    podman start --attach kept
    print_commit kept
}

# like_vfs USE [ARGUMENT...]
like_vfs() {
    local expected=/tmp/$1.vfs
    "$@" >/tmp/actual
    if [[ ! -e $expected ]]; then
        (
            enter vfs vfs
            "$1" >/tmp/expected
        )
        mv /tmp/expected "$expected"
    fi
    grep -q ' f 644 0:0' "$expected"
    diff --unified=0 "$expected" /tmp/actual >&2
}

check() {
    local name=$1 first=${2-} second=${3-}
    case $name in
    server)
        # A mount's type comes from its program's file name, so ask the server too.
        enter plyfs plyfs
        load_image python
        # shellcheck disable=SC2016 # the inner shell expands it
        podman unshare sh -ec 'root=$(podman image mount python); cat "$root/opt/noted"
            plyfs status --json "$root" | jq --exit-status ".requests.lookup > 0"
            podman image unmount python'
        ;;
    force_mask)
        enter masked plyfs 'force_mask = "0700"'
        like_vfs use_switch
        ;;
    switch)
        enter "$first-$second" "$first"
        like_vfs use_switch enter "$first-$second" "$second"
        ;;
    *)
        enter plyfs plyfs
        like_vfs "use_$name"
        ;;
    esac
}

checks=(server build run_diff_commit read_only uidmap overlay_volume force_mask)
for peer in fuse-overlayfs-{1,2}; do
    checks+=("switch $peer plyfs" "switch plyfs $peer")
done

if [[ ${1-} == --one ]]; then
    read -ra words <<<"$2"
    check "${words[@]}"
    exit
fi
passed=0 failed=0
for name in "${checks[@]}"; do
    [[ $name =~ ${1-} ]] || continue
    started=$SECONDS
    if "$0" --one "$name" >/tmp/log 2>&1; then
        echo "ok      $name ($((SECONDS - started)) s)"
        passed=$((passed + 1))
    else
        echo "FAILED  $name"
        tail -n 40 /tmp/log
        failed=$((failed + 1))
    fi
done
find /tmp/stores/*/.local/state/plyfs -name server.log -exec tail -n 20 {} + 2>/dev/null || true
echo "$passed passed, $failed failed"
((passed > 0 && failed == 0)) || exit 1
