# shellcheck shell=bash
# Runs the calling script again as root, in a view of this machine whose changes are thrown away.
# The view has loopback alone, a /dev/fuse that anyone may open, and a plain user.

make_share() {
    share=$(mktemp -d)
    chmod 755 "$share"
    trap 'rm -rf "$share"' EXIT
}

# in_throwaway SECONDS ARGUMENT...: there, $share is /run/share and the checkout /run/checkout.
in_throwaway() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    # shellcheck disable=SC2016 # the inner shell expands them
    "${sudo[@]}" bash -ec 'scratch=$(mktemp -d); trap "rm -rf --one-file-system $scratch" EXIT
        timeout --verbose --signal KILL "$1" unshare --mount --net --pid --fork --kill-child \
            bash -ec "$2" "$scratch" "${@:3}"' - "$1" \
        "$(declare -f enter_throwaway); enter_throwaway \"\$0\" \"\$@\"" "$share" "$(realpath "$0")" "${@:2}"
}

# enter_throwaway SCRATCH SHARE SCRIPT ARGUMENT...
enter_throwaway() {
    umask 022
    cd "$1" || exit
    mkdir memory && mkdir -m 1777 tmp
    mount -t tmpfs tmpfs memory
    mkdir memory/{upper,work,root}
    mount -t overlay -o lowerdir=/,upperdir=memory/upper,workdir=memory/work overlay memory/root
    cd memory/root || exit
    mount -t proc proc proc
    mount --rbind /dev dev
    mount --rbind /sys sys
    # On the disk, since neither an overlay nor an old kernel's tmpfs can hold a plain user's upper.
    mount --bind "$1/tmp" tmp
    mount --bind "$1/tmp" var/tmp
    mount -t tmpfs -o mode=755 tmpfs run
    mount --bind -o ro --mkdir "$2" run/share
    mount --bind -o ro --mkdir "${3%/*}/.." run/checkout
    mknod -m 666 run/fuse c 10 229
    mount --bind run/fuse dev/fuse
    echo tester:x:4242:4242::/tmp/tester:/bin/sh >>etc/passwd
    install -d -o 4242 -g 4242 tmp/tester
    ip link set lo up
    pivot_root . .
    umount --lazy .
    cd /tmp || exit
    # Not `exec`: this shell is process 1, and must reap detached servers.
    env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/tmp LC_ALL=C.UTF-8 \
        "/run/checkout/ci/${3##*/}" "${@:4}" || exit
}

as_user() {
    HOME=/tmp/tester setpriv --reuid 4242 --regid 4242 --clear-groups "$@"
}
