# shellcheck shell=bash
# Whoever creates many files writes past the kernel's cache. Others must not be able to tell.

plyfs mount --backend fuse --lower base --upper upper merged

# trace OPTION...: attaches strace to the server.
trace() {
    strace -f -p "$(status_of merged .pid)" -o trace "$@" 2>attached &
    eventually grep -q attached attached
}

# create FILE: opens it as descriptor 3, after enough other files.
create() {
    local other
    for other in {1..8}; do : >"$1.$other"; done
    exec 3>"$1"
}

test_a_single_file_is_read_back_from_the_cache_and_one_of_many_is_not() { # as root user
    head -c 1M /dev/urandom >merged/single
    cmp merged/single upper/single
    same "$(status_of merged '.requests.read // 0')" 0
    create merged/file
    head -c 1M /dev/urandom >&3
    cmp merged/file upper/file
    (($(status_of merged .requests.read) > 0)) || fail 'it was cached'
}

test_a_reader_sees_each_write() { # as root user
    create merged/log
    for line in {1..20}; do
        echo "$line" >&3
        same "$(<merged/log)" "$(seq "$line")"
    done
}

test_a_mapping_and_a_write_to_one_page_both_arrive() { # as root
    create merged/file
    printf ........ >&3
    # The page is read and changed after the kernel has sent the write, and before the server makes it.
    trace -e pwrite64 -e inject=pwrite64:delay_enter=500ms
    python3 -c 'import mmap, os, threading, time
file = open("merged/file", "r+b"); pages = mmap.mmap(file.fileno(), 0)
writer = threading.Thread(target=os.pwrite, args=(3, b"write", 0)); writer.start()
while "write" not in open("trace").read(): time.sleep(0.01)
pages[5:] = b"map"; writer.join(); assert pages[:] == b"writemap", pages[:]; pages.flush()'
    same "$(<upper/file)" writemap
}

test_a_write_costs_the_same_privileges_as_on_a_plain_file() { # as root userns user
    local file
    for file in plain merged/file; do
        create "$file"
        chmod 6755 "$file"
        [[ $IDENTITY == user ]] || setcap cap_net_raw=p "$file"
        echo data >&3
        stat -c %a "$file" >>modes
        same "$(getcap "$file")" ''
    done
    same "$(uniq modes | wc -l)" 1
}

test_a_synchronous_write_is_synced() { # as root
    trace -e fsync,fdatasync
    python3 -c 'import os
for name in range(9): file = os.open(f"merged/{name}", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
for _ in range(5): os.write(file, b"0")'
    same "$(grep -c 'fdatasync(' trace)" 5
}
