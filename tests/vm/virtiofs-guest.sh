# shellcheck shell=dash
# The guest's side of tests/vm/virtiofs. It runs twice, with a reboot between.

# expect WHAT WANTED SEEN
expect() {
    [ "$2" = "$3" ] || { echo "FAILED $1: wanted '$2', saw '$3'" && exit 1; }
    echo "ok $1"
}

attach() {
    mkdir -p "/mnt/$1"
    mount -t virtiofs "$1" "/mnt/$1"
}

contents() {
    (cd "$1" && grep -r '' . | sort | xargs)
}
written='./changed:new ./changed:old ./folder/made:new ./renamed:old'

if [ ! -e /rebooted ]; then
    expect "the root is virtiofs" 1 "$(grep -c '^root / virtiofs rw' /proc/mounts)"
    expect "Python runs" '[42]' "$(python3 -c '
import json, os, sqlite3
db = sqlite3.connect("/opt/answers.db")
with db:
    db.execute("create table answers as select 6 * 7")
with open("/opt/large", "wb") as file:
    file.write(os.urandom(3 << 20))
    file.flush()
    os.fsync(file.fileno())
print(json.dumps(db.execute("select * from answers").fetchone()))')"

    cd /opt || exit
    echo more >>noted
    rm -r opaque case/README
    mkdir opaque
    mv private moved
    ln -s noted symbolic
    echo owned >/owned
    chown 12:34 /owned
    chmod 4750 /owned
    mknod -m 620 /device c 1 3

    for tag in folders fallback; do
        attach $tag
        cd /mnt/$tag || exit
        echo new >>changed
        mv kept renamed
        rm -r deleted folder
        mkdir folder
        echo new >folder/made
        cd /
        umount /mnt/$tag
        attach $tag
        expect "$tag: changes outlast a remount" "$written" "$(contents /mnt/$tag)"
    done
    touch /rebooted
    sync
    # With everything still mounted, as after a crash.
    exec >/dev/null 2>&1
    reboot -f
    exit 1
fi

expect "owners, modes and devices outlast a reboot" \
    '-rwsr-x--- 12:34 0:0 crw--w---- 0:0 1:3 drwx------ 1000:1000 0:0' \
    "$(stat -c '%A %u:%g %t:%T' /owned /device /opt/moved | xargs)"
expect "Python finds its database after a reboot" '(42,)' "$(python3 -c '
import sqlite3
print(sqlite3.connect("/opt/answers.db").execute("select * from answers").fetchone())')"
describe /opt | sed 's/^/root: /'
for tag in folders fallback; do
    attach $tag
    expect "$tag: changes outlast a reboot" "$written" "$(contents /mnt/$tag)"
    describe /mnt/$tag | sed "s/^/$tag: /"
done
