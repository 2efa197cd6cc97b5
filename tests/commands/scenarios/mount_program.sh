# shellcheck shell=bash
# The forms in which container tools and mount(8) call plyfs, and the options that they give.

mkdir upper work
layers=lowerdir=top:base,upperdir=upper,workdir=work

test_detaches_and_ends_with_the_mount() { # as root userns user
    local pid
    # The substitution reads both pipes to their end, as podman does.
    same "$(plyfs -o "$layers,,volatile," merged 2>&1)" ""
    same "$(type_of merged)" fuse.plyfs
    echo new >merged/both
    pid=$(status_of merged .pid)
    if [[ $IDENTITY == user ]]; then fusermount3 -u merged; else umount merged; fi
    # At once, and in spite of `volatile`.
    plyfs merged "-o$layers" -o volatile
    same "$(<merged/both)" new
    eventually has_exited "$pid"
}

test_foreground_and_debug() { # as root
    local flag
    for flag in -f -d -odebug; do
        plyfs -o "$layers" "$flag" merged &
        eventually is_mounted merged
        same "$(<merged/both)" top
        same "$(status_of merged .pid)" "$!"
        umount merged
        wait "$!"
    done
}

test_help_and_typos() { # as user
    contains "$(plyfs -h)" "-o OPTIONS TARGET" "SOURCE TARGET"
    contains "$(plyfs -o ro --help)" uidmapping=
    contains "$(plyfs -V)" "plyfs 0."
    exits 2 plyfs mout -o lowerdir=base merged
    said "similar subcommand" mount
    exits 2 plyfs stats merged
    said "similar subcommand" status
    exits 2 plyfs -o lowerdir=base
    said TARGET
    exits 1 plyfs -o lowerdir=nowhere merged
    said nowhere "does not exist"
    exits 1 plyfs -o lowerdir=base,uidmapping=0:1 merged
    said STORED:SHOWN:LENGTH
    same "$(type_of merged)" ""
}

test_options_as_tools_give_them() { # as root userns
    local label='context="system_u:object_r:container_file_t:s0:c1,c2"'
    local tuning=threaded=1,fast_ino=1,writeback=0,splice_read,max_write=131072,xino=auto
    same "$(plyfs -o "$layers,private,$label,lazytime,nodev,noatime,fsync=0,$tuning" merged 2>&1)" ""
    contains "$(findmnt -no OPTIONS merged)" nodev noatime
    umount merged
    exits 0 plyfs -o lowerdir=top:base,noacls merged
    said ignoring noacls '"noacl"'
    exits 1 touch merged/new
    said "Read-only file system"
}

test_500_relative_symlinks() { # as userns
    local n lowers=()
    mkdir l layers layers/{1..500}
    for n in {1..500}; do
        echo "$n" >"layers/$n/shared"
        : >"layers/$n/$n"
        lowers+=("l/$n")
    done
    (cd l && ln -s ../layers/* .)
    : >layers/250/.wh.500
    plyfs -o "lowerdir=$(IFS=: && echo "${lowers[*]}"),upperdir=upper,workdir=work" merged
    same "$(<merged/shared)" 1
    same "$(find merged -type f | wc -l)" 500
}

# As with `podman run -v "$HOME:/src:O"`, where the storage lies in the volume.
test_upper_inside_the_lower() { # as root userns
    mkdir -p base/store/{upper,work,merged}
    plyfs -o lowerdir=base,upperdir=base/store/upper,workdir=base/store/work base/store/merged
    echo new >base/store/merged/both
    same "$(<base/store/merged/store/upper/both)" new
    echo other >base/store/merged/store/upper/both
    same "$(cat base/store/merged/both base/both | xargs)" "new base"
    same "$(ls base/store/merged/store/merged)" ""
    rm -r base/store/merged/dir
    test -e base/dir/file
}

test_mount_and_fstab() { # as root
    : >top/.wh.dir
    # mount(8) gives its helpers the standard PATH.
    mount --bind /tmp/bin /usr/local/bin
    mount --bind /tmp/bin/plyfs /usr/local/bin/plyfs
    echo "my-layers $PWD/merged fuse.plyfs defaults,nofail,x-note,lowerdir=$PWD/top:$PWD/base 0 0" >fstab
    mount --all --fstab fstab
    mount --all --fstab fstab
    same "$(findmnt -rno SOURCE,FSTYPE merged)" "my-layers fuse.plyfs"
    same "$(ls -A merged)" $'.wh.dir\nboth\ndir'
    umount merged
    mount -t fuse.plyfs none merged -o "$layers,oci_whiteouts=on"
    same "$(ls -A merged)" both
    umount merged
    plyfs none merged -s -n -v -o "$layers,volatile"
    test -d work/work/incompat/volatile
}

test_kernel_never_shows_a_wrong_view() { # as root
    local option
    break_fuse
    for option in oci_whiteouts=on xattr_permissions uidmapping=0:1:1 gidmapping=0:1:1 \
        squash_to_root squash_to_uid=1 squash_to_gid=1 static_nlink noacl noxattrs ino32_t; do
        exits 1 plyfs mount -o "$layers,$option" merged
        said "cannot honour" "${option%=*}"
    done
    exits 1 plyfs -o "$layers" merged
    said /dev/fuse
    same "$(type_of merged)" ""
}

test_static_nlink_and_small_inode_numbers() { # as root
    mkdir other base/dir/{a,b}
    mount -t tmpfs tmpfs other
    touch other/{1..50}
    plyfs -o lowerdir=top:other:base,upperdir=upper,workdir=work,static_nlink,ino32_t merged
    mkdir -p merged/new/inner
    touch merged/1
    same "$(find merged -type d -printf '%n\n' | sort -u)" 1
    same "$(find merged -printf '%i\n' | awk '$1 < 2^32' | sort -u | wc -l)" 58
}

test_noacl_and_noxattrs() { # as root
    setfacl -m "u:$PLAIN_UID:-" top/both
    setfattr -n user.note -v kept top/both
    plyfs -o "$layers,noxattrs=0" merged
    exits 1 as_user cat merged/both
    umount merged
    plyfs -o "$layers,noacl" merged
    same "$(as_user cat merged/both)" top
    same "$(getfattr -m - merged/both | grep -v '^#')" user.note
    exits 1 setfacl -m u:1:r merged/both
    said "not supported"
    umount merged
    plyfs -o "$layers,noxattrs=1" merged
    same "$(as_user cat merged/both)" top
    exits 1 setfattr -n user.new merged/both
    said "not supported"
    exits 1 getfattr -n user.note merged/both
    cp /bin/true merged/true
    merged/true
    (umask 027 && mkdir merged/masked)
    same "$(stat -c %a merged/masked)" 750
}

test_timeout() { # as root
    local option before asked=()
    for option in "" timeout=0; do
        plyfs -o "$layers,$option" merged
        stat merged/both merged/both >/dev/null
        before=$(status_of merged .requests.lookup)
        stat merged/both merged/both >/dev/null
        asked+=($(($(status_of merged .requests.lookup) - before)))
        umount merged
    done
    same "${asked[*]}" "0 2"
}
