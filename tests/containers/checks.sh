#!/bin/bash
# The checks of ./run. A `use_*` function drives podman as a user would and prints what came of it;
# that must equal what it prints with the vfs driver, which copies folders and mounts no overlay.
set -Eeuo pipefail
shopt -s inherit_errexit
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
volumes=()
# shellcheck source=/dev/null
. /tmp/tests/store.sh
# shellcheck source=/dev/null
. /tmp/tests/images.sh

# run_in IMAGE 'PODMAN-OPTIONS' COMMAND...
run_in() {
    local options
    read -ra options <<<"$2"
    podman run --pull never "${volumes[@]}" "${options[@]}" "$1" /mnt/on-right-root "${@:3}"
}

# Prints an image's tree as the kernel makes it from the saved layers, as on another machine.
print_saved() (
    podman save --quiet "$1" >"$HOME/saved.tar"
    local saved=$HOME/saved.tar id
    id=$(podman image inspect --format '{{.Id}}' "$1")
    use_store "receiver-$lane" native
    podman load --quiet --input "$saved" >/dev/null
    run_in "$id" --rm /mnt/tree
)

print_commit() {
    podman commit --quiet "$1" committed >/dev/null
    print_saved committed
    podman rm "$1" >/dev/null
}

use_build() {
    load_image debian
    buildah build --layers --isolation chroot --network host --pull-never "${volumes[@]}" \
        --tag built --file /tmp/tests/Containerfile /tmp/fixtures/debs >&2
    run_in built --rm /mnt/tree
    print_saved built
}

use_read_only() {
    load_image python
    run_in python '--rm --read-only' sh -ec '/mnt/tree /opt; if touch /opt/new 2>&1; then exit 1; fi'
}

use_uidmap() {
    load_image python
    run_in python '--name mapped --uidmap 0:1:5000 --gidmap 0:2:5000' /mnt/session
    if [[ $HOME == */vfs-* ]]; then
        # vfs commits a new capability with the mapped root's id, 1, where the image needs plain root.
        print_commit mapped | sed -E 's/^(security.capability=0x010000)03(.{32})01000000$/\102\2/'
    else
        print_commit mapped
    fi
}

use_overlay_volume() {
    local volume=$HOME/volume
    load_image python
    mkdir -p "$volume/folder"
    echo old | tee "$volume"/{changed,deleted} >"$volume/folder/file"
    run_in python "--rm --volume $volume:/srv:O" sh -ec '
        cd /srv
        if grep -qx fuse.plyfs /media/root-type; then findmnt --types fuse.plyfs /srv >&2; fi
        echo new | tee added >>changed
        rm -r deleted folder
        mkdir folder
        /mnt/tree /srv'
    (cd "$volume" && grep -r . | sort)
}

# use_container [STORE DRIVER]: the store changes to DRIVER for the second start, then to plyfs.
use_container() {
    load_image python
    run_in python '--name kept' /mnt/session
    if (($#)); then use_store "$1" "$2"; fi
    podman start --attach kept
    # A commit under fuse-overlayfs 1.10 brings back files from beneath folders that it had made anew.
    if (($#)); then use_store "$1" plyfs; fi
    podman diff kept | sort
    print_commit kept
}

# like_vfs USE [ARGUMENT...]
like_vfs() {
    local expected=/tmp/$1.vfs actual=$HOME/actual
    "$@" >"$actual"
    (
        flock 9
        if [[ ! -e $expected ]]; then
            use_store "vfs-$lane" vfs
            "$1" >"$expected.partial"
            mv "$expected.partial" "$expected"
        fi
    ) 9>"$expected.lock"
    grep -q ' f 644 0:0' "$expected"
    diff --unified=0 "$expected" "$actual"
}

check() {
    case $1 in
    server)
        # A mount's type may come from its program's file name, so ask the server too.
        use_store "plyfs-$lane" plyfs
        load_image python
        # shellcheck disable=SC2016 # the inner shell expands it
        podman unshare sh -ec 'root=$(podman image mount python); cat "$root/opt/noted"
            plyfs status --json "$root" | jq --exit-status ".requests.lookup > 0"
            podman image unmount python'
        ;;
    starts | instructions | guide | lazy)
        use_store "$1" native
        cd "$HOME"
        "check_$1"
        ;;
    force_mask)
        use_store masked plyfs 'force_mask = "0700"'
        like_vfs use_container
        ;;
    switch)
        use_store "$2-$3" "$2"
        like_vfs use_container "$2-$3" "$3"
        ;;
    *)
        use_store "plyfs-$lane" plyfs
        like_vfs "use_$1"
        ;;
    esac
}

# Two checks run at a time, each in a lane with stores of its own.
lane=${LANE-}
case ${1-} in
--check)
    check "${@:2}"
    exit
    ;;
--report)
    if "$0" --check "${@:2}" >"/tmp/log-$lane" 2>&1; then
        echo "ok      ${*:2} ($SECONDS s)"
        exit
    fi
    echo "FAILED  ${*:2}"$'\n'"$(tail -n 40 "/tmp/log-$lane")"
    exit 1
    ;;
esac

checks=(build container uidmap force_mask "switch fuse-overlayfs-"{1,2}" plyfs"
    "switch plyfs fuse-overlayfs-"{1,2} read_only overlay_volume server starts instructions guide lazy)
chosen=$(printf '%s\n' "${checks[@]}" | grep -E -e "${1-}") || { echo "no such check" >&2 && exit 2; }
if ! xargs -L 1 -P 2 --process-slot-var LANE "$0" --report <<<"$chosen"; then
    find /tmp/stores/*/{.local/state,run}/plyfs/server.log -exec tail -v {} + 2>/dev/null || true
    exit 1
fi
echo "All $(wc -l <<<"$chosen") checks passed in $SECONDS s."
