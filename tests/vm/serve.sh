# shellcheck shell=bash
# The host's side of a guest's test or benchmark: private namespaces, and servers run by a plain user.

# shellcheck source=/dev/null
. "$(dirname "${BASH_SOURCE[0]}")/guest.sh"
user=4242
declare -A servers

# isolate SECONDS PLYFS ARGUMENT...: runs the calling script again with the ARGUMENTs, as root in
# namespaces of its own. There, it goes on in the user's folder, whose store has the image `python`.
# The folder `image` is the same, as umoci unpacks it.
isolate() {
    if [[ ! ${GUEST_SCRATCH-} ]]; then
        local sudo=() status=0
        [[ -x $2 && -f $2 ]] || { echo "cannot run: $2 is no program; build plyfs first" >&2 && exit 1; }
        ((EUID == 0)) || sudo=(sudo)
        GUEST_SCRATCH=$(mktemp -d)
        install -D "$2" "$GUEST_SCRATCH/bin/plyfs"
        install "$GUEST_FIXTURES/bin/virtiofsd" "$GUEST_SCRATCH/bin"
        "${sudo[@]}" env GUEST_SCRATCH="$GUEST_SCRATCH" GUEST_FIXTURES="$GUEST_FIXTURES" \
            timeout --verbose --foreground --signal KILL "$1" \
            unshare --mount --net --pid --fork --kill-child --mount-proc "$0" "${@:3}" || status=$?
        "${sudo[@]}" rm -rf --one-file-system "$GUEST_SCRATCH"
        exit "$status"
    fi
    umask 022
    cd "$GUEST_SCRATCH" || exit
    mount -t tmpfs -o mode=755 tmpfs /run
    chmod 755 bin
    chown "$user:$user" .
    export PATH=$PWD/bin:$PATH PLYFS_STORE=$PWD/store HOME=$PWD XDG_RUNTIME_DIR=$PWD LC_ALL=C
    mkdir oci
    mount --bind -o ro "$GUEST_FIXTURES/oci" oci
    umoci --log error raw unpack --image oci:python image >&2 &
    as_user plyfs image import oci:oci:python python >&2
    wait $!
}

as_user() {
    setpriv --reuid "$user" --regid "$user" --clear-groups "$@"
}

# serve TAG COMMAND...: starts a server that listens on TAG.sock, and gives the guest its device.
serve() {
    "${@:2}" >"$1.log" 2>&1 &
    servers[$1]=$!
    until [[ -S $1.sock ]]; do
        kill -0 $! 2>/dev/null || { cat "$1.log" >&2 && return 1; }
        sleep 0.05
    done
    guest_share "$1.sock" "$1"
}

# Once the VMM has gone, each server must end by itself, with success.
await_servers() {
    local tag
    for tag in "${!servers[@]}"; do
        if ! timeout 20 tail --pid "${servers[$tag]}" --sleep-interval 0.05 --follow /dev/null ||
            ! wait "${servers[$tag]}"; then
            echo "the server of $tag did not end cleanly:" >&2
            cat "$tag.log" >&2
            return 1
        fi
    done
}
