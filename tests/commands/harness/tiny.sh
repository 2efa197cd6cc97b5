# shellcheck shell=bash
# An image in which commands can run.

# The image `tiny`: a few of this machine's programs, with no /dev, /proc, /sys or /etc/hosts.
import_tiny() {
    local programs=(/bin/{sh,cat,stat,chown,ln,env,unshare,tty,id})
    mkdir -p tiny/{etc,home/guest}
    { printf '%s\n' "${programs[@]}" && ldd "${programs[@]}" | grep -o '\s/[^ ]*'; } |
        sort -u | xargs cp --parents --dereference --target-directory tiny
    echo image >tiny/both
    echo mine >tiny/home/guest/file
    ln -sf /run/resolver tiny/etc/resolv.conf
    chmod 751 tiny tiny/etc
    tar --create --file tiny.tar --directory tiny --owner 0 --group 0 --exclude guest .
    tar --append --file tiny.tar --directory tiny --owner 1000 --group 1001 ./home/guest
    plyfs image import tar:tiny.tar tiny >/dev/null 2>&1
}

# Root gives the plain user subordinate ids, and then acts as that user.
grant_ids() {
    echo tester:200000:65536 >/run/ids
    mount --bind /run/ids /etc/subuid
    mount --bind /run/ids /etc/subgid
    chown -R "$PLAIN_UID:$PLAIN_UID" /tmp/{home,case}
}
