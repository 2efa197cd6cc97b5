#!/bin/bash
# Runs a script as a plain user with subordinate ids, who exists only in private namespaces.
# There, /tmp holds tests/, fixtures/, bin/plyfs, and inside/ for a container's /mnt.
# Usage: isolate.sh SECONDS PLYFS SCRIPT [ARGUMENT...]
set -euo pipefail
here=$(dirname "$(realpath "$0")")

case $1 in
--as-root)
    scratch=$(mktemp -d)
    trap 'rm -rf --one-file-system "$scratch"' EXIT
    timeout --verbose --foreground --signal KILL "$2" \
        unshare --mount --net --pid --fork --kill-child --mount-proc "$0" --inside "$scratch" "${@:3}"
    exit
    ;;
--inside) ;;
*)
    for tool in podman buildah runc newuidmap fuse-overlayfs getfattr jq "$2"; do
        command -v "$tool" >/dev/null || { echo "cannot run: $tool is missing" >&2 && exit 1; }
    done
    fixtures=$("$here/../../ci/fixtures")
    sudo=()
    ((EUID == 0)) || sudo=(sudo)
    exec "${sudo[@]}" "$0" --as-root "$1" "$fixtures" "$(realpath "$(command -v "$2")")" "${@:3}"
    ;;
esac
scratch=$2 fixtures=$3 plyfs=$4 script=$5
user=4242

umask 022
chmod 1777 "$scratch"
mkdir "$scratch"/{bin,tests,fixtures,inside}
install "$plyfs" "$scratch/bin/plyfs"
[[ ! -e $plyfs-slow-link ]] || install "$plyfs-slow-link" "$scratch/bin/plyfs-slow-link"
install "$script" "$scratch/script"
install -m 644 "$here"/{store.sh,images.sh,starts.txt,Containerfile} "$here/../../docs/guides/build-an-image.md" \
    "$here/../../bench/lazy-setup.sh" "$scratch/tests"
# The images are of this machine's release, so its programs run in them.
install "$here"/inside/* /usr/bin/{get,set}fattr /usr/sbin/setcap "$scratch/inside"
mount --bind -o ro "$fixtures" "$scratch/fixtures"
# shellcheck source=tests/commands/harness/machine.sh
. "$here/../commands/harness/machine.sh"
own_machine "$scratch" "$user" /tmp
echo tester:100000:65536 | tee /run/subuid >/run/subgid
for file in subuid subgid; do
    mount --bind "/run/$file" "/etc/$file"
done
ip link set lo up
# It changes this namespace alone; podman warns without it.
mount --make-rshared /

cd /tmp
# Not `exec`: this shell is process 1, and must reap detached servers.
env -i PATH=/tmp/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 \
    setpriv --reuid "$user" --regid "$user" --clear-groups /tmp/script "${@:6}" || exit
