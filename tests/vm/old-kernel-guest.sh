# shellcheck shell=dash
# The guest's half of conformance/old-kernel. $1 lists the users who try the main commands first.
uname -r | grep '^6\.1\.'
mkdir -p /etc /run /tmp /var/tmp
chmod 1777 /tmp /var/tmp
chmod 666 /dev/fuse
chown 0:0 /guest/bin/fusermount3 && chmod 4755 /guest/bin/fusermount3
printf '%s\n' root:x:0:0::/tmp:/guest/bin/sh tester:x:1000:1000::/tmp:/guest/bin/sh >/etc/passwd
ln -s /proc/self/mounts /etc/mtab
ln -s busybox /guest/bin/sh

cat >/tmp/commands <<'END'
set -e
trap 'echo "the main commands as $(id -un): status $?"' EXIT
cd "$(mktemp -d)"
export HOME=$PWD PATH=/guest/bin
mkdir -p base/dir merged root/bin
echo old >base/file
plyfs mount --backend fuse --lower base --upper changes merged
echo new >>merged/file
test "$(plyfs diff merged)" = 'M  file'
plyfs unmount merged
test "$(cat changes/file base/file | xargs)" = 'old new old'
plyfs run --lower base --memory 1M -- busybox true 2>&1 | grep -q 'needs Linux 6.6'

cp /guest/bin/busybox root/bin
plyfs image import dir:root small
plyfs run --image small --commit greeting -- /bin/busybox sh -c 'echo hello >/greeting'
for backend in fuse kernel; do
    test "$(plyfs run --backend $backend --image greeting -- /bin/busybox cat /greeting)" = hello
    test "$(plyfs run --backend $backend --lower base -- busybox rm file 2>&1 | head -n 1)" = 'D  file'
    test -e base/file
done
END
for user in $1; do
    su "$user" -c 'TERM=dumb sh /tmp/commands'
done

set --
while read -r word; do
    set -- "$@" "$word"
done </guest/arguments
plyfs-conformance "$@" --intended /guest/intended.toml --time-limit 900
