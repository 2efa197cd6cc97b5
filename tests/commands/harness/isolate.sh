#!/bin/bash
# Runs one scenario on a machine state of its own. Started as root by ../main.rs.
# Usage: isolate.sh BINARY HAS_LIBFUSE3 TOPIC NAME IDENTITY
set -euo pipefail

if [[ $1 != --inside ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf --one-file-system "$scratch"' EXIT
    timeout --verbose --signal KILL 120 unshare --mount --net --pid --fork --kill-child --mount-proc \
        "$0" --inside "$scratch" "$@"
    exit
fi
scratch=$2 binary=$3 has_libfuse3=$4 topic=$5 name=$6 identity=$7
user=4242

# The scratch folder becomes /tmp, holding all that a plain user could not reach in the checkout.
chmod 1777 "$scratch"
mkdir "$scratch"/{bin,tests,home,case}
touch "$scratch/bin/plyfs"
mount --bind "$binary" "$scratch/bin/plyfs"
for tool in faults bad-registry; do
    [[ -e $binary-$tool ]] || continue
    touch "$scratch/bin/plyfs-$tool"
    mount --bind "$binary-$tool" "$scratch/bin/plyfs-$tool"
done
mount --bind -o ro "$(dirname "$0")/.." "$scratch/tests"
fixtures=${PLYFS_FIXTURES:-$(dirname "$0")/../../../target/fixtures}
[[ ! -d $fixtures ]] || mount --bind -o ro --mkdir "$fixtures" "$scratch/fixtures"
mkdir "$scratch/examples"
mount --bind -o ro "$(dirname "$0")/../../../examples" "$scratch/examples"
# shellcheck source=tests/commands/harness/machine.sh
. "$(dirname "$0")/machine.sh"
own_machine "$scratch" "$user" /tmp/home
ip link set lo up

become=()
if [[ $identity != root ]]; then
    chown "$user:$user" /tmp/{home,case}
    become=(setpriv --reuid "$user" --regid "$user" --clear-groups)
fi
if [[ $identity == userns ]]; then
    become+=(unshare --map-root-user --mount)
fi

cd /tmp/case
umask 022
# Not `exec`: this shell is process 1, and must reap detached servers.
env -i PATH=/tmp/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/tmp/home LC_ALL=C.UTF-8 \
    IDENTITY="$identity" PLAIN_UID="$user" HAS_LIBFUSE3="$has_libfuse3" SEED="${PLYFS_SEED:-1}" \
    "${become[@]}" bash /tmp/tests/harness/scenario.sh "$topic" "$name" && exit
status=$?
cat /tmp/home/.local/state/plyfs/server.log 2>/dev/null || true
exit "$status"
