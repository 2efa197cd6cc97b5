# shellcheck shell=bash
# A file's creator writes past the kernel's cache. Others must not be able to tell.

plyfs mount --backend fuse --lower base --upper upper merged

# trace OPTION...: attaches strace to the server.
trace() {
    strace -f -p "$(status_of merged .pid)" -o trace "$@" 2>attached &
    eventually grep -q attached attached
}

test_a_reader_sees_each_write() { # as root user
    exec 3>merged/log
    for line in {1..20}; do
        echo "$line" >&3
        same "$(<merged/log)" "$(seq "$line")"
    done
}

test_a_mapping_and_a_write_to_one_page_both_arrive() { # as root
    exec 3>merged/file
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
        exec 3>"$file"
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
    dd if=/dev/zero of=merged/file bs=1 count=5 oflag=dsync status=none
    same "$(grep -c 'fdatasync(' trace)" 5
}
