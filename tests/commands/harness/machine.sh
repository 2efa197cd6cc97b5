# shellcheck shell=bash

# own_machine SCRATCH UID HOME: in a private mount namespace, makes SCRATCH the /tmp of a machine
# that has a plain user, "tester", and nothing in its other temporary folders.
own_machine() {
    local folder
    mount --rbind "$1" /tmp
    for folder in /var/tmp /dev/shm /run; do
        mount -t tmpfs tmpfs "$folder"
    done
    # A FUSE device that anyone may open, as on most desktops, and a name that fusermount3 can look up.
    mknod -m 666 /run/fuse c 10 229
    mount --bind /run/fuse /dev/fuse
    { cat /etc/passwd && echo "tester:x:$2:$2::$3:/bin/sh"; } >/run/passwd
    mount --bind /run/passwd /etc/passwd
}
