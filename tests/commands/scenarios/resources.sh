# shellcheck shell=bash
# What the server uses, and what happens when something runs out.

many_files() {
    mkdir -p base/many/{1..20}
    touch base/many/{1..20}/{1..100}
}

test_full_upper_bytes() { # as root userns
    mkdir small
    mount -t tmpfs -o size=1m tmpfs small
    head -c 3M /dev/urandom >base/big
    plyfs mount --lower base --upper small/upper merged
    exits 1 tee -a merged/big <<<more
    said "No space left on device"
    cmp base/big merged/big
    test ! -e small/upper/big
    same "$(status_of merged .log)" ~/.local/state/plyfs/server.log
    contains "$(<~/.local/state/plyfs/server.log)" "$PWD/merged" bytes
    # The half-made copy must not keep the space.
    head -c 900K /dev/zero >merged/fits
}

test_full_upper_inodes() { # as root userns
    mkdir small
    mount -t tmpfs -o nr_inodes=30 tmpfs small
    PLYFS_LOG_FILE=log plyfs mount --lower base --upper small/upper merged
    exits 1 touch merged/{1..40}
    said "No space left on device"
    exits 1 tee -a merged/both <<<more
    same "$(<merged/both)" base
    contains "$(<log)" inodes
}

test_log_stays_out_of_the_layers() { # as user
    HOME=$PWD/base XDG_RUNTIME_DIR=$PWD/top plyfs mount --lower base merged
    same "$(status_of merged .log)" "$PWD/top/plyfs/server.log"
}

test_idle_server_never_wakes() { # as root
    local pid before
    plyfs mount --lower base --upper upper merged
    cp -r merged/dir merged/copy
    pid=$(status_of merged .pid)
    sleep 1
    before=$(cat "/proc/$pid"/task/*/schedstat; grep ctxt_switches "/proc/$pid"/task/*/status)
    sleep 2
    same "$(cat "/proc/$pid"/task/*/schedstat; grep ctxt_switches "/proc/$pid"/task/*/status)" "$before"
}

test_stays_within_its_descriptor_limit() { # as root user
    local file fd
    many_files
    (ulimit -n 128 && plyfs mount --lower base --upper upper merged)
    for file in merged/many/{1..8}/*; do
        exec {fd}>>"$file"
        echo "$file" >&"$fd"
    done
    same "$(find merged/many -type f -exec cat {} + | wc -l)" 800
    same "$(find merged/many -type f | wc -l)" 2000
}

test_raises_its_soft_descriptor_limit() { # as user
    (ulimit -Sn 100 && ulimit -Hn 900 && plyfs mount --lower base merged)
    grep -E 'Max open files +900 +900' "/proc/$(status_of merged .pid)/limits"
}

test_warm_pass_sends_no_request() { # as root userns user
    local before
    many_files
    plyfs mount --lower top --lower base --upper upper merged
    ln -s both merged/link
    # Not `ls -l` or find: the kernel caches neither security labels nor statfs.
    pass() {
        ls -Rs merged >/dev/null
        cat merged/{both,link,dir/file} merged/many/*/* >/dev/null
        test ! -e merged/dir/absent
    }
    pass
    pass
    before=$(status_of merged .requests)
    pass
    same "$(status_of merged .requests)" "$before"
}

few_nodes() {
    (($(status_of merged .nodes) < 10))
}

test_frees_what_the_kernel_forgets() { # as root
    many_files
    plyfs mount --lower base --upper upper merged
    find merged -type f -exec cat {} +
    (($(status_of merged .nodes) > 2000))
    # A remount drops this filesystem's unused dentries, and no other's.
    mount --internal-only -o remount merged
    eventually few_nodes
    (($(status_of merged .descriptors) < 10))
}

test_writeback_gathers_small_writes_until_close() { # as userns
    plyfs mount --lower base --upper upper -o writeback merged
    head -c 4M /dev/urandom >data
    dd if=data of=merged/copy bs=4k status=none
    cmp data upper/copy
    (($(status_of merged .requests.write) < 100))
    echo more >>merged/both
    same "$(<upper/both)" $'base\nmore'
}

test_large_reads_fill_no_hole() { # as userns
    mkdir memory
    mount -t tmpfs tmpfs memory
    head -c 9000000 /dev/urandom >memory/dense
    truncate -s 9M memory/sparse
    plyfs mount --lower memory merged
    for file in dense sparse; do
        dd if="merged/$file" bs=1M status=none | cmp - "memory/$file"
    done
    same "$(stat -c %b memory/sparse)" 0
}

test_descriptor_table_never_grows_while_serving() { # as userns
    local pid before
    mkdir -p base/many/{1..500}
    plyfs mount --lower base merged
    pid=$(status_of merged .pid)
    before=$(grep FDSize "/proc/$pid/status")
    find merged >/dev/null
    (($(status_of merged .descriptors) > 256))
    same "$(grep FDSize "/proc/$pid/status")" "$before"
}

# Such a thread would be starved, and the process cannot end without it.
test_no_thread_takes_idle_priority_beside_busy_cores() { # as userns
    local spinners=() server
    for _ in $(seq 0 "$(getconf _NPROCESSORS_ONLN)"); do
        sh -c 'while :; do :; done' &
        spinners+=($!)
    done
    plyfs mount --backend fuse --lower base --upper upper merged
    server=$(status_of merged .pid)
    perl -e '-e "merged/missing$_" and die for 1..300'
    kill "${spinners[@]}"
    (($(status_of merged .requests.lookup) >= 300)) || fail "the lookups did not reach the server"
    # The 41st field is the scheduling policy, and 5 is SCHED_IDLE.
    [[ ! $(awk '$41 == 5' /proc/"$server"/task/*/stat) ]] || fail "a thread has idle priority"
}
