# shellcheck shell=bash
# Mounting, unmounting and the life of the server.

test_mount_write_unmount() { # as root userns user
    local before output
    before=$(tree_of top && tree_of base)
    # Reading the output to its end shows that the server has let go of it.
    output=$(plyfs mount --lower top --lower base --upper upper merged 2>&1)
    # A libfuse older than fuser's bindings says this, although it only does the mounting.
    same "${output#fuse: warning: library too old, some operations may not work}" ""
    same "$(type_of merged)" fuse.plyfs
    same "$(<merged/both)" top
    echo more >>merged/dir/file
    rm merged/both
    plyfs unmount merged
    flock --nonblock upper true
    same "$(type_of merged)" ""
    same "$(<upper/dir/file)" $'deep\nmore'
    same "$(stat -c '%F %t:%T' upper/both)" "character special file 0:0"
    same "$(tree_of top && tree_of base)" "$before"
    test -d upper.work
    test ! -e ~/.local/state/plyfs
}

test_links_libfuse3_only_with_the_feature() { # as root
    local links=false
    [[ $(ldd /tmp/bin/plyfs) != *libfuse3* ]] || links=true
    same "$links" "$HAS_LIBFUSE3"
}

test_sigterm_unmounts_in_the_foreground() { # as root userns user
    plyfs mount -f --lower base --upper upper merged &
    eventually test -e merged/both
    same "$(status_of merged .pid)" $!
    kill -TERM $!
    wait $!
    same "$(type_of merged)" ""
}

test_sigterm_ends_a_busy_detached_server() { # as root user
    local pid
    pid=$(plyfs mount --json --lower base --upper upper merged | jq .pid)
    exec 3>merged/open
    echo kept >&3
    kill -TERM "$pid"
    eventually has_exited "$pid"
    same "$(type_of merged)" ""
    same "$(<upper/open)" kept
}

test_nohup_is_respected() { # as root
    nohup plyfs mount -f --lower base merged &
    eventually test -e merged/both
    kill -HUP $!
    sleep 0.3
    same "$(<merged/both)" base
}

test_umount_ends_the_server() { # as root userns
    plyfs mount -f --lower base merged &
    eventually test -e merged/both
    umount merged
    wait $!
}

test_dead_mount_is_cleared() { # as root userns user
    local pid
    plyfs mount --lower base --upper upper merged
    echo kept >merged/new
    exec 3<merged/new
    pid=$(status_of merged .pid)
    kill -KILL "$pid"
    eventually has_exited "$pid"
    eventually flock --nonblock upper true
    same "$(status_of merged .state)" dead
    exits 1 plyfs mount --lower base merged
    said merged "plyfs unmount"
    same "$(plyfs unmount --json merged/ | jq .dead)" true
    plyfs mount --lower base --upper upper merged
    same "$(<merged/new)" kept
}

test_busy_mount_stays() { # as root user
    plyfs mount --lower base merged
    exec 3<merged/both
    exits 1 plyfs unmount merged
    said merged busy
    exec 3<&-
    same "$(<merged/both)" base
    plyfs unmount merged
}

test_unmount_leaves_other_things_alone() { # as root
    exits 1 plyfs unmount merged
    said "nothing is mounted" merged
    mount -t tmpfs tmpfs merged
    exits 1 plyfs unmount merged
    said tmpfs
    same "$(type_of merged)" tmpfs
}

test_unmount_syncs_only_when_asked_and_only_the_upper() { # as root
    local flag trace=(strace -f -y -o trace -e 'trace=sync,syncfs,fsync,fdatasync')
    for flag in --json --sync; do
        "${trace[@]}" -o server-trace plyfs mount -f --lower base --upper upper merged &
        eventually test -e merged/both
        echo data >merged/new
        "${trace[@]}" plyfs unmount "$flag" merged
        wait $!
        exits 1 grep -E ' (sync|syncfs)\(' trace server-trace
        exits "$([[ $flag == --sync ]] && echo 0 || echo 1)" grep -F "$PWD/upper/new>" trace
    done
}

test_server_keeps_nothing_of_its_caller() { # as root
    mkdir elsewhere
    mount -t tmpfs tmpfs elsewhere
    (cd elsewhere && flock ../lock plyfs mount --lower ../base ../merged)
    flock --nonblock lock true
    eventually umount elsewhere
    same "$(<merged/both)" base
}

test_new_files_follow_the_callers_umask_not_the_servers() { # as root user
    (umask 077 && plyfs mount --lower base --upper upper merged)
    (umask 0 && touch merged/new)
    same "$(stat -c %a merged upper/new)" $'755\n666'
}
