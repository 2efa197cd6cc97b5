# shellcheck shell=dash
# The guest's side of tests/vm/disks. It runs three times: it reboots, is killed, and ends cleanly.

# expect WHAT WANTED SEEN
expect() {
    [ "$2" = "$3" ] || { echo "FAILED $1: wanted '$2', saw '$3'" && exit 1; }
    echo "ok $1"
}

python() {
    chroot /mnt/root /usr/bin/python3 -c "import sqlite3; db = sqlite3.connect('/opt/answers.db'); $1"
}

# write NAME: each kind of change, made durable.
write() {
    seq 100000 >"$1"
    echo "$1" >>noted
    rm "../srv/stack/file$2"
    chown "$2:$2" "$1"
    sync
}

# written NAME...
written() {
    for name; do
        seq 100000 | cmp - "$name"
    done
    echo "$(xargs <noted) $(stat -c %u "$@" | xargs) $(find ../srv/stack -name 'file*' | wc -l) $(ls opaque)"
}

# shellcheck source=/dev/null
. /guest/attach
cd /mnt/root/opt || exit

if [ ! -e rebooted ]; then
    plyfs-images tree /mnt/root >/mnt/state/tree
    expect "Python runs" '(42,)' "$(python "db.execute('create table answers as select 6 * 7')
print(db.execute('select * from answers').fetchone())")"
    rm -r opaque
    mkdir opaque
    touch opaque/new
    write rebooted 5
    # With everything still mounted, as after a crash.
    exec >/dev/null 2>&1
    reboot -f
    exit 1
elif [ ! -e killed ]; then
    expect "writes outlast a reboot" 'noted rebooted 5 35 new' "$(written rebooted)"
    write killed 6
    # The kill comes in the middle of more writing.
    mkdir busy
    for number in $(seq 100000); do
        seq 2000 >"busy/$number"
        [ $((number % 5)) != 0 ] || sync
        [ "$number" != 12 ] || echo ready >/dev/ttyS3
    done
    exit 1
fi

expect "synced writes outlast a killed VMM" 'noted rebooted killed 5 6 34 new' "$(written rebooted killed)"
expect "Python finds its database" '(42,)' "$(python "print(db.execute('select * from answers').fetchone())")"
rm -r busy
mv ../srv/stack ../srv/moved
mknod null c 1 3
cd /
plyfs-images tree /mnt/root >/mnt/state/last-tree
umount /mnt/root /mnt/state /mnt/lower
