#!/bin/bash
# `plyfs vm-disk`, read back by QEMU, e2fsck and the host's kernel. tests/vm/disks boots a guest.

# shellcheck source=/dev/null
. /tmp/tests/harness/images.sh

small_image() {
    layer a etc/kept=a etc/gone=a old/deep/file=a moved/file=a kind=a "big=$(seq 12000)"
    layer b etc/.wh.gone= name=lower NAME=upper
    image oci one a.tar b.tar
    plyfs image import oci:oci:one one >/dev/null
}

# Hands the folder to the plain user, who imports the image.
small_image_of_user() {
    small_image
    chown -R "$PLAIN_UID:$PLAIN_UID" .
}

is_clean() {
    e2fsck -fn "$1" >/tmp/home/fsck 2>&1 || fail "$(</tmp/home/fsck)"
    # It also succeeds when it would only mend counts.
    ! grep -q '? no' /tmp/home/fsck || fail "$(</tmp/home/fsck)"
}

# superblock DISK FIELD
superblock() {
    dumpe2fs -h "$1" 2>/dev/null | sed -n "s/^$2: *//p"
}

# same_bytes VMDK RAW: has QEMU copy out the disk that the descriptor describes.
same_bytes() {
    : >events
    # shellcheck disable=SC2094 # the commands wait for the answers
    {
        echo '{"execute": "qmp_capabilities"} {"execute": "drive-backup", "arguments":
            {"device": "disk", "target": "copy", "format": "raw", "sync": "full"}}'
        until grep -Eq 'BLOCK_JOB_COMPLETED|"error"|^qemu' events; do sleep 0.02; done
        echo '{"execute": "quit"}'
    } | qemu-system-x86_64 -M none -nodefaults -display none -qmp stdio \
        -drive "if=none,id=disk,format=vmdk,readonly=on,file=${1//,/,,}" >>events 2>&1 || fail "$(<events)"
    cmp copy "$2" || fail "$(<events)"
    rm copy
}

# Mounts a folder's raw disks on `guest`, as a guest would.
merge() {
    mkdir -p lower state guest
    mount -t erofs -o loop,ro "$1/lower.raw" lower
    mount -t ext4 -o loop "$1/upper.ext4" state
    mount -t overlay -o lowerdir=lower,upperdir=state/upper,workdir=state/work overlay guest
}

facts_of() (
    cd "$1" || exit
    tree_of .
    find . -printf '%p %U:%G %T@\n' -not -type d -printf '%p %s %n\n' | sort
    find . -type c,b -exec stat -c '%n %t:%T' {} + | sort
    find . -print0 | sort -z | xargs -0 getfattr --no-dereference --dump --match - --encoding hex
)

# The changes that anyone may make.
change() (
    cd "$1" || exit
    rm -r name old kind
    mkdir -p old/deep kind many
    echo new >old/deep/other
    echo more >>etc/kept
    mv moved elsewhere
    echo linked >first && ln first etc/second
    ln -s first short && ln -s "$(printf 'long%.0s' {1..100})" long
    mkfifo fifo
    touch --date '1960-01-01 00:00:00.5' empty && touch --date 2200-01-01 'ü, "odd"'
    (cd many && seq -f "%g-$(printf 'x%.0s' {1..200})" 400 | xargs touch)
    truncate -s 9M sparse hole
    for block in 1 5 9 300 700 1500; do
        echo "$block" | dd of=sparse bs=4k seek="$block" conv=notrunc status=none
    done
    setfattr -n user.small -v 1 first
    setfattr -n user.large -v "$(seq 600)" first
    setfattr -n user.root -v 1 .
    setfacl -m u:12:rw,g:34:r empty && setfacl -d -m u:12:rwx kind
    chmod 2750 kind && chmod 600 big
)

test_vmdk_and_raw_hold_the_same_bytes() { # as user
    small_image
    plyfs vm-disk --image one vm
    plyfs vm-disk --image one --format raw raw
    same_bytes vm/lower.vmdk raw/lower.raw
    same "$(find vm raw -mindepth 1 | sort | xargs)" 'raw/lower.raw raw/upper.ext4 vm/lower.vmdk vm/upper.ext4'
    same "$(stat -c %a vm/upper.ext4 raw/lower.raw | xargs)" '600 600'
    same "$(stat -c %s vm/upper.ext4)" $((16 << 30))
    (($(du -B1 vm/upper.ext4 | cut -f1) < 20000000)) || fail "it takes $(du -h vm/upper.ext4)"
    (($(stat -c %s vm/lower.vmdk) < 1000))
    contains "$(superblock vm/upper.ext4 'Filesystem features')" has_journal
    is_clean vm/upper.ext4
}

test_it_runs_no_other_program() { # as user
    small_image
    strace -f -e trace=execve,execveat -o calls plyfs vm-disk --image one vm
    same "$(grep -c execve calls)" 1
}

test_every_size_is_clean() { # as user
    small_image
    # Among them, last groups too short for a superblock's copy or for an inode table.
    for shape in 16M 20000001 '16m 4000' 131076K 144MiB '0.5G 10' '1GB 240k' 2097156K '2064M 500k' \
        '4G 1023984' '5G 1.2M' 100G; do
        read -r size inodes <<<"$shape"
        plyfs vm-disk --image one --force --size "$size" ${inodes:+--inodes "$inodes"} vm >/dev/null
        is_clean vm/upper.ext4
        wanted=${inodes:-0}
        (($(superblock vm/upper.ext4 'Free inodes') > $(numfmt --from iec "${wanted^^}"))) ||
            fail "too few inodes for $shape"
    done
    same "$(superblock vm/upper.ext4 'Block count')" $((100 << 18))
}

test_the_kernel_shows_the_image() { # as root
    small_image_of_user
    as_user plyfs vm-disk --image one --format raw vm
    merge vm
    plyfs mount --backend fuse --image one merged
    diff <(facts_of merged) <(facts_of guest)
    same "$(cat guest/name guest/NAME | xargs)" 'lower upper'
    change guest
    umount guest state
    is_clean vm/upper.ext4
}

test_an_upper_of_root_is_carried_over() { # as root
    small_image
    for way in fuse:metacopy=on kernel:metacopy=on fuse:userxattr; do
        plyfs mount --backend "${way%:*}" -o "${way#*:}" --image one --upper "${way/:/-}" merged
        change merged
        chown 100000:70000 merged/first merged/NAME && chown -h 5:6 merged/short
        chmod 4755 merged/first
        setcap cap_net_raw=ep merged/first
        setfattr -h -n trusted.note -v 1 merged/short
        mknod merged/null c 1 3 && mknod merged/disk b 259 70000
        facts_of merged >expected
        plyfs unmount merged
        plyfs vm-disk --image one --format raw --size 64M --force --upper "${way/:/-}" vm
        is_clean vm/upper.ext4
        merge vm
        facts_of guest | diff expected -
        (($(stat -c %b guest/sparse) < 200)) || fail "the holes were filled"
        umount guest state lower
    done
}

test_a_plain_users_upper_keeps_its_owners() { # as root
    small_image_of_user
    as_user mkdir -p changes/etc
    as_user tee changes/{etc/kept,null,plain,mine} </dev/null
    as_user mknod changes/big c 0 0
    as_user mkdir changes/old
    as_user setfattr -n user.overlay.opaque -v y changes/old
    for stored in .=0:0:0755 etc=0:0:0755 old=7:8:0700 etc/kept=12:34:4750 null=0:0:0666:char-1-3 \
        "mine=$PLAIN_UID:5:0644"; do
        as_user setfattr -n user.containers.override_stat -v "${stored#*=}" "changes/${stored%=*}"
    done
    as_user plyfs vm-disk --image one --format raw --size 64M --upper changes vm
    is_clean vm/upper.ext4
    merge vm
    same "$(stat -c '%A %u:%g %t:%T' guest/{,etc/kept,null,old} | xargs)" \
        'drwxr-xr-x 0:0 0:0 -rwsr-x--- 12:34 0:0 crw-rw-rw- 0:0 1:3 drwx------ 7:8 0:0'
    same "$(stat -c %u:%g guest/{plain,mine} | xargs)" "0:0 $PLAIN_UID:5"
    [[ ! -e guest/big && -e guest/name ]]
    same "$(ls -A guest/old)$(getfattr -R -d -m '^user' guest)" ''
    [[ ! -e changes.work ]]
}

test_what_a_plain_user_ran_is_carried_over() { # as root
    small_image_of_user
    as_user unshare --map-root-user --mount bash -ec "$(declare -f tree_of facts_of)
        plyfs mount --backend fuse --image one --upper changes merged >&2
        (cd merged; rm -r old; echo new >>etc/kept; ln etc/kept link; ln -s link symbolic; chmod 0 big)
        facts_of merged
        plyfs unmount merged >&2" >expected
    as_user plyfs vm-disk --image one --format raw --size 64M --upper changes vm
    merge vm
    facts_of guest | diff expected -
}

test_a_moved_file_of_the_image_keeps_the_users_id() { # as root
    tar -C base --owner "$PLAIN_UID" --group 5 -cf base.tar .
    mkdir -p changes/elsewhere
    mknod changes/dir c 0 0
    setfattr -n user.overlay.redirect -v /dir changes/elsewhere
    chown -R "$PLAIN_UID:$PLAIN_UID" .
    as_user plyfs image import base.tar base
    as_user plyfs vm-disk --image base --format raw --size 16M --upper changes vm
    merge vm
    same "$(<guest/elsewhere/file) $(stat -c %u:%g guest/elsewhere/file)" "deep $PLAIN_UID:5"
}

test_a_layer_larger_than_an_extent() { # as root
    # Reading a hole on tmpfs fills no cache.
    cd /dev/shm || exit
    export PLYFS_STORE=$PWD/store
    mkdir huge
    truncate -s 2100M huge/file
    echo end >>huge/file
    echo after >huge/next
    tar -C huge --sparse -cf huge.tar .
    plyfs image import huge.tar huge
    plyfs vm-disk --image huge --size 16M vm
    plyfs vm-disk --image huge --size 16M --format raw raw
    (($(stat -c %s raw/lower.raw) > 2 << 30)) || fail "the disk is too small to show anything"
    same "$(awk '$1 == "RW" && $2 >= 4194304' vm/lower.vmdk)" ''
    same_bytes vm/lower.vmdk raw/lower.raw
    merge raw
    same "$(tail -qc 4 guest/file) $(<guest/next)" 'end after'
}

test_odd_paths() { # as user
    for odd in 'a space, a comma' "it's \"quoted\" \$HOME \\ ü:"$'\n'x; do
        export PLYFS_STORE="$PWD/store $odd"
        rm -rf a.d b.d oci
        small_image
        plyfs vm-disk --image one --size 16M --format raw --force raw >/dev/null
        PLYFS_STORE=/nowhere plyfs vm-disk --store "store $odd" --image one --size 16M "$odd" >text
        same_bytes "$PWD/$odd/lower.vmdk" raw/lower.raw
        plyfs vm-disk --image one --size 16M --force --json "$odd" >json
        same "$(jq -r .upper.path json)" "$PWD/$odd/upper.ext4"
        eval "set -- $(sed '/^$/,$d; 1d' text)"
        same "$(printf '%s\n' "$@")" "$(jq -r '.qemu_args[]' json)"
        same "$(sed '1,/^# In the guest/d' text)" "$(jq -r '.guest_commands[]' json)"
        # QEMU opens both disks, and ends before it runs anything.
        (cd / && qemu-system-x86_64 -S -nodefaults -display none -monitor stdio "$@" <<<quit)
    done
}

test_prune_spares_what_a_vmdk_names() { # as user
    small_image
    plyfs vm-disk --image one --size 16M vm
    plyfs vm-disk --image one --size 16M --format raw raw
    plyfs image remove one
    same "$(plyfs image prune --json | jq -c '[.layers, .in_use]')" '[0,1]'
    same_bytes vm/lower.vmdk raw/lower.raw
    rm vm/lower.vmdk
    same "$(plyfs image prune --json | jq -c '[.layers, .in_use]')" '[2,0]'
}

test_a_refusal_touches_nothing() { # as user
    small_image
    plyfs vm-disk --image one --size 16M vm
    echo state >vm/upper.ext4
    mkdir full latin
    head -c 17M /dev/zero >full/file
    touch latin/$'\xe9'
    before=$(find vm store -printf '%p %i %C@\n')
    exits 1 plyfs vm-disk --image one --format raw vm
    said upper.ext4 --force
    while IFS='|' read -r status options cause; do
        for folder in vm new; do
            # shellcheck disable=SC2086 # several words
            exits "$status" plyfs vm-disk --force $options $folder
            said "$cause"
        done
    done <<END
1|--image missing|missing
1|--image one --size 16|from 16M to 2T
1|--image one --size 3T|from 16M to 2T
2|--image one --size big|K, M, G or T
1|--image one --size 1G --inodes 1M|raise --size
1|--image one --size 4G --inodes 1023985|room for 1023984
1|--image one --upper absent|absent
1|--image one --upper full --size 16M|--size
1|--image one --upper latin|UTF-8
END
    same "$(find vm store -printf '%p %i %C@\n')" "$before"
    [[ ! -e new && ! -e absent ]]
    plyfs vm-disk --image one --size 16M --force vm
    is_clean vm/upper.ext4
}

test_one_of_two_at_once_wins() { # as user
    small_image
    for run in 1 2 3; do
        { plyfs vm-disk --image one vm >/dev/null 2>&1 && echo "$run"; } >>winners &
    done
    wait
    same "$(wc -l <winners) $(find vm -type f | wc -l)" '1 2'
}
