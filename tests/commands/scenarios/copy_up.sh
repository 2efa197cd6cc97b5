# shellcheck shell=bash
# What a comparison with the kernel cannot show: a server without privilege, and what a copy costs.

test_stalled_copy_blocks_only_its_file() { # as root
    local server writer
    mkdir slow slow.layer
    head -c 1M /dev/urandom >slow.layer/big
    plyfs mount --lower slow.layer slow
    plyfs mount --lower slow --lower base --upper upper merged
    # Everything but the data is cached before the layer's server stops.
    ls -lR merged >/dev/null
    ls -lR merged >/dev/null
    server=$(status_of slow .pid)
    kill -STOP "$server"
    mkdir merged/dir/beside
    dd if=/dev/zero of=merged/big bs=1 count=1 conv=notrunc status=none &
    writer=$!
    sleep 0.5
    echo more >>merged/dir/file
    mv merged/dir/file merged/dir/beside/
    same "$(<merged/dir/beside/file)" $'deep\nmore'
    test ! -e upper/big
    kill -CONT "$server"
    wait "$writer"
    cmp --ignore-initial 1 merged/big slow.layer/big
}

test_copy_shares_blocks_where_it_can() { # as root
    local before
    truncate -s 400M disk
    mkfs.xfs -q -m reflink=1 disk
    mkdir xfs
    mount -o loop disk xfs
    mkdir xfs/lower
    head -c 64M /dev/urandom >xfs/lower/big
    sync -f xfs
    before=$(stat -f -c %f xfs)
    plyfs mount --lower xfs/lower --upper xfs/upper merged
    chmod 600 merged/big
    cmp xfs/lower/big xfs/upper/big
    # A real copy would take 16,384 blocks.
    ((before - $(stat -f -c %f xfs) < 1000))
}

test_lower_keeps_its_access_times() { # as root userns user
    touch -d @1000000000 base/dir/file base/dir
    plyfs mount --lower base --upper upper merged
    ls merged/dir >/dev/null
    cat merged/dir/file >/dev/null
    echo more >>merged/dir/file
    same "$(stat -c %X base/dir base/dir/file | sort -u)" 1000000000
}

test_read_only_things_are_copied_up() { # as user
    mkdir -p base/sealed/inner
    echo old | tee base/sealed/inner/{open,shut} >/dev/null
    chmod 444 base/sealed/inner/shut
    setfattr -n user.kept -v yes base/sealed/inner
    chmod 555 base/sealed/inner base/sealed
    plyfs mount --lower base --upper upper merged
    echo new >>merged/sealed/inner/open
    touch merged/sealed/inner/shut
    mv merged/sealed merged/moved
    plyfs unmount merged
    same "$(stat -c %a upper/moved upper/moved/inner{,/shut} | xargs)" "555 555 444"
    same "$(getfattr --only-values -n user.kept upper/moved/inner)" yes
    same "$(<upper/moved/inner/open)" $'old\nnew'
}

test_open_files_outlive_their_mode_and_name() { # as root user
    local number fd fds=()
    # Far more of them than the server has descriptors.
    (ulimit -n 100 && plyfs mount --lower base --upper upper merged)
    for number in {1..300}; do
        exec {fd}<>"merged/$number"
        fds[number]=$fd
        chmod 0 "merged/$number"
        ((number % 2)) || rm -f "merged/$number"
    done
    for number in {1..300}; do
        echo "$number" >&"${fds[number]}"
    done
    for number in {1..300}; do
        same "$(stat -L -c '%a %h %s' "/dev/fd/${fds[number]}")" "0 $((number % 2)) $((${#number} + 1))"
        fd=${fds[number]}
        exec {fd}>&-
    done
    plyfs unmount merged
    same "$(find upper -type f -perm 0 | wc -l)" 150
    same "$(ls -A upper.work/work)" ""
}

test_foreign_ancestors_keep_their_owner() { # as root
    mkdir -p base/home/user
    chown "$PLAIN_UID:$PLAIN_UID" . merged base/home/user
    as_user plyfs mount --lower base --upper upper merged
    as_user touch merged/home/user/new
    as_user plyfs unmount merged
    as_user plyfs mount --lower base --upper upper merged
    same "$(as_user stat -c '%u %a' merged/home)" "0 755"
    exits 1 as_user touch merged/home/other
}

test_mountpoint_inside_a_lower_is_not_entered() { # as root userns user
    mkdir base/view
    plyfs mount --lower base --upper upper base/view
    same "$(cd base/view && find . | sort | xargs)" ". ./both ./dir ./dir/file ./view"
}
