# shellcheck shell=bash
# Owners that are mapped, squashed, or stored in attributes.

mkdir upper work
layers=lowerdir=top:base,upperdir=upper,workdir=work
key=user.containers.override_stat

owners() {
    stat -c %u:%g "$@" | xargs
}

stats() {
    stat -c %u:%g:%A "$@" | xargs
}

stored() {
    getfattr --only-values -n "$key" "$1"
}

remount() {
    plyfs unmount merged
    plyfs -o "$layers,$1" merged
}

test_mapping() { # as root
    local program maps=uidmapping=:0:1000:1:1:110000:65536,gidmapping=0:2000:1:1:120000:65536
    touch base/{one,far}
    chown 1:2 base/one
    chown 70000:70000 base/far
    chmod 777 upper
    plyfs -o "$layers,$maps" merged
    setpriv --reuid 110004 --regid 120005 --clear-groups touch merged/new
    chown 110006:120007 merged/dir/file
    setpriv --reuid 110000 --regid 120001 --clear-groups sh -c 'echo more >>merged/one'
    same "$(owners upper/{new,dir,dir/file,one})" "5:6 0:0 7:8 1:2"
    umount merged
    for program in plyfs fuse-overlayfs; do
        "$program" -o "$layers,$maps" merged
        same "$(owners merged/{both,one,far,new})" "1000:2000 110000:120001 65534:65534 110004:120005"
        umount merged
    done
}

test_mapping_in_acls_and_capabilities() { # as root
    setfacl -m u:5:-,g:6:r top/both
    setfacl -m d:u:7:rwx base/dir
    cp /bin/true base/tool
    setcap cap_net_raw=p base/tool
    plyfs -o "$layers,uidmapping=0:1000:100,gidmapping=0:2000:100" merged
    contains "$(getfacl -n merged/both)" user:1005:--- group:2006:r--
    exits 1 setpriv --reuid 1005 --regid 1 --clear-groups cat merged/both
    setfacl -m u:1009:rw merged/both
    contains "$(getfacl -n upper/both)" user:5:--- user:9:rw- group:6:r--
    setpriv --reuid 1000 --regid 2000 --clear-groups touch merged/dir/new
    contains "$(getfacl -n upper/dir/new)" user:7:rwx
    contains "$(getfacl -n merged/dir/new)" user:1007:rwx
    contains "$(getcap -n merged/tool)" "cap_net_raw=p [rootid=1000]"
    setcap -n 1000 cap_chown=p merged/tool
    same "$(getcap -n upper/tool)" "upper/tool cap_chown=p"
}

test_squashing() { # as root
    local program
    chown 5:6 top/both
    for program in fuse-overlayfs plyfs; do
        "$program" -o "$layers,squash_to_root" merged
        same "$(owners merged/both)" 0:0
        umount merged
        "$program" -o "$layers,squash_to_uid=7,squash_to_gid=8" merged
        same "$(owners merged merged/both)" "7:8 7:8"
        umount merged
    done
    plyfs -o "$layers,squash_to_uid=7,squash_to_root" merged
    echo more >>merged/both
    same "$(owners merged/both upper/both)" "7:0 5:6"
}

test_one_uid_keeps_any_owner() { # as user
    local expected="1:2:-rwsr-xr-x 3:4:drwxr-xr-x 5:6:lrwxrwxrwx 7:8:prw-r--r-- 9:9:lrwxrwxrwx"
    ln -s both base/old-link
    plyfs -o "$layers,xattr_permissions=2" merged
    ln -s dir/file merged/link
    mkfifo merged/pipe
    chown 1:2 merged/both
    chmod 4755 merged/both
    chown 3:4 merged/dir
    chown -h 5:6 merged/link
    chown 7:8 merged/pipe
    chown -h 9:9 merged/old-link
    for _ in before after; do
        same "$(stats merged/{both,dir,link,pipe,old-link})" "$expected"
        same "$(cat merged/{link,old-link} | xargs)" "deep top"
        same "$(find merged -type l -o -type p | wc -l)" 3
        remount xattr_permissions
    done
    same "$(stored upper/both)" 1:2:4755:file
    same "$(stats upper/both)" "$PLAIN_UID:$PLAIN_UID:-rwxr-xr-x"
    mv merged/link merged/dir/moved
    same "$(readlink merged/dir/moved)" dir/file
    rm merged/{pipe,old-link}
    same "$(ls merged)" $'both\ndir'
}

test_stored_owners_in_a_layer() { # as user userns
    printf both >top/link
    touch top/null
    setfattr -n "$key" -v 0:0:0555 top
    setfattr -n "$key" -v 0:0:0000 top/both
    setfattr -n "$key" -v 0:0:0555:dir base/dir
    setfattr -n "$key" -v 0:0:0777:symlink top/link
    setfattr -n "$key" -v 0:0:0666:char-1-3 top/null
    # The attribute on a layer's root turns them on.
    plyfs -o "$layers" merged
    for _ in before after; do
        same "$(stats merged/{both,dir,link,null})" \
            "0:0:---------- 0:0:dr-xr-xr-x 0:0:lrwxrwxrwx 0:0:crw-rw-rw-"
        same "$(stat -c %t:%T merged/null) $(readlink merged/link)" "1:3 both"
        echo more | tee -a merged/both >>merged/dir/file
        touch -h merged/{link,null}
        remount ""
    done
    same "$(cat merged/both merged/dir/file | xargs)" "top more more deep more more"
}

test_modes_that_lock_the_owner_out() { # as user
    plyfs -o "$layers,xattr_permissions=2" merged
    chmod 0 merged/dir/file merged/dir
    (umask 777 && echo secret >merged/new && mkdir merged/shut)
    remount xattr_permissions=2
    same "$(stat -c %a merged/{dir,dir/file,new,shut} | xargs)" "0 0 0 0"
    same "$(cat merged/{new,dir/file} | xargs)" "secret deep"
    exits 1 test -x merged/new
    chmod 100 merged/new
    test -x merged/new
    plyfs unmount merged
    rm -r upper
}

# Only real root gets a mknod past the kernel, so root calls and a plain user serves.
test_devices_of_a_plain_server() { # as root
    echo user_allow_other >fuse.conf
    mount --bind fuse.conf /etc/fuse.conf
    chown -R "$PLAIN_UID:$PLAIN_UID" .
    as_user plyfs -o "$layers,xattr_permissions=2,allow_other" merged
    mknod -m 640 merged/disk b 8 1
    mknod merged/null c 1 3
    chown 0:6 merged/disk
    exits 1 as_user chown "$PLAIN_UID" merged/disk
    umount merged
    as_user plyfs -o "$layers,xattr_permissions=2" merged
    same "$(as_user stat -c %u:%g:%A:%t:%T merged/{disk,null} | xargs)" \
        "0:6:brw-r-----:8:1 0:0:crw-r--r--:1:3"
    same "$(stored upper/disk)" 0:6:0640:block-8-1
    test -f upper/disk
}

test_stored_owners_are_shared_with_fuse_overlayfs() { # as root
    fuse-overlayfs -o "$layers,xattr_permissions=2" merged
    echo new | tee merged/changed >merged/theirs
    chmod 640 merged/{theirs,changed}
    chown 1:2 merged/{theirs,changed}
    umount merged
    plyfs -o "$layers,xattr_permissions=2" merged
    same "$(stats merged/theirs)" 1:2:-rw-r-----
    chown 3:4 merged/changed
    touch merged/dir/ours
    plyfs unmount merged
    fuse-overlayfs -o "$layers,xattr_permissions=2" merged
    same "$(stats merged/{theirs,changed,dir/ours})" "1:2:-rw-r----- 3:4:-rw-r----- 0:0:-rw-r--r--"
}

test_upper_says_that_it_stores_owners() { # as root
    local program
    plyfs -o "$layers,xattr_permissions=2" merged
    chown 3:4 merged/dir/file
    plyfs unmount merged
    for program in plyfs fuse-overlayfs; do
        "$program" -o lowerdir=upper:base merged
        same "$(stats merged/{dir,dir/file})" "0:0:drwxr-xr-x 3:4:-rw-r--r--"
        umount merged
    done
}

test_stored_privileges_go_with_a_write() { # as userns
    plyfs -o "$layers,xattr_permissions=2" merged
    setcap cap_net_raw=p merged/both
    remount xattr_permissions=2
    same "$(getcap merged/both upper/both)" "merged/both cap_net_raw=p"
    echo more >>merged/both
    chmod 6755 merged/dir/file
    chown 0:0 merged/dir/file
    remount xattr_permissions=2
    same "$(getcap merged/both)" ""
    same "$(stat -c %a merged/dir/file)" 755
}

test_real_mode_0_is_copied_up() { # as userns
    chmod 0 base/dir/file
    chmod 555 base/dir
    plyfs -o "$layers,xattr_permissions=2" merged
    echo more >>merged/dir/file
    same "$(stat -c %a merged/dir{,/file} base/dir{,/file} | xargs)" "555 0 555 0"
    same "$(xargs <merged/dir/file)" "deep more"
}

test_stored_owners_cannot_be_forged() { # as user
    local name
    plyfs -o "$layers,xattr_permissions=2" merged
    chown 1:2 merged/both
    same "$(getfattr -m - merged/both)" ""
    exits 1 setfattr -x "$key" merged/both
    for name in "$key" user.fuseoverlayfs.override_stat user.overlay.plyfs.owner \
        user.containers.override_security.capability; do
        setfattr -n "$name" -v 0:0:4777:symlink merged/both merged/dir/file
    done
    remount xattr_permissions=2
    same "$(stats merged/{both,dir/file})" "1:2:-rw-r--r-- $PLAIN_UID:$PLAIN_UID:-rw-r--r--"
    same "$(getcap merged/both)" ""
}
