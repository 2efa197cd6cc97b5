# shellcheck shell=bash
# SEEK_DATA and SEEK_HOLE count what the kernel has not yet sent to the server.

# Prints the stretches of data in merged/file, after the given Python has written to `fd`.
stretches_after() {
    python3 -c '
import errno, mmap, os, sys
fd, at = os.open("merged/file", os.O_RDWR | os.O_CREAT), 0
exec(sys.argv[1])
try:
    while True:
        start = os.lseek(fd, at, os.SEEK_DATA)
        at = os.lseek(fd, start, os.SEEK_HOLE)
        print(start >> 16, at >> 16)
except OSError as error:
    assert error.errno == errno.ENXIO' "$1" | xargs
}

test_a_mapping_fills_holes() { # as root user
    truncate -s 1M top/file
    plyfs mount --lower top --upper upper merged
    same "$(stretches_after 'm = mmap.mmap(fd, 0); m[2 << 16:4 << 16] = m[8 << 16:10 << 16] = b"x" * (2 << 16)')" '2 4 8 10'
    same "$(stretches_after 'm = mmap.mmap(fd, 0); m[4 << 16:5 << 16] = b"x" * (1 << 16)')" '2 5 8 10'
}

test_cached_writes_fill_holes() { # as root user
    plyfs mount -o writeback --lower top --upper upper merged
    same "$(stretches_after 'for n in 1, 2, 7: os.pwrite(fd, b"x" * (1 << 16), n << 16)')" '1 3 7 8'
    same "$(stretches_after 'os.pwrite(fd, b"x" * (1 << 16), 8 << 16)')" '1 3 7 9'
}

test_more_seeks_than_workers_all_end() { # as root
    plyfs mount --lower top --upper upper merged
    python3 -c '
import concurrent.futures, mmap, os, threading
ready = threading.Barrier(40)
def seek(number):
    fd = os.open(f"merged/{number}", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 1 << 20)
    mapping = mmap.mmap(fd, 0)
    mapping[1 << 16] = 1
    ready.wait()
    return os.lseek(fd, 0, os.SEEK_DATA)
assert set(concurrent.futures.ThreadPoolExecutor(40).map(seek, range(40))) == {1 << 16}'
}
