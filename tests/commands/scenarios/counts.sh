# shellcheck shell=bash
# shellcheck disable=SC2016  # The quoted code is Perl.
# What common operations may cost in requests and in the server's system calls. Unlike times, these
# do not vary. Each budget is the sum of the steps that its comment names.

FILES=100
# For what the kernel asks once for each mount or directory.
SLACK=20

# The calls differ a little between filesystems.
mkdir memory
mount -t tmpfs tmpfs memory
cp -r top base merged memory
cd memory || exit

# Nobody waits for a RELEASE, and it depends on the kernel whether one follows a CREATE.
total_requests() {
    status_of merged '[.requests | del(.release)[]] | add // 0'
}

# Those that wait or get memory are left out, and with them the two that carry each request.
calls_so_far() {
    grep -cE '^[0-9]+ +[a-z_0-9]+\(' calls || true
}

# On one core nothing is read ahead, so every call belongs to a request.
serve_traced() {
    local unseen=read,writev,ppoll,futex,sched_yield,sched_setaffinity,fcntl,%memory,%signal,%network
    local core
    core=$(taskset -cp $$ | grep -oE '[0-9]+$')
    taskset -c "$core" strace -f -qq -o calls -e "trace=!$unseen" \
        plyfs mount -f --backend fuse --lower top --lower base --upper upper merged &
    eventually is_mounted merged
    stat merged/dir >/dev/null
}

# costs REQUESTS CALLS COMMAND...: for each of the FILES that COMMAND handles, at most and at least
# nearly that. A budget that is too generous would hide a later regression.
costs() {
    local requests calls name
    local -A budget=([requests]=$1 [calls]=$2)
    requests=$(total_requests) calls=$(calls_so_far)
    "${@:3}" >/dev/null
    sleep 0.1
    calls=$(($(calls_so_far) - calls)) requests=$(($(total_requests) - requests))
    for name in requests calls; do
        ((${!name} <= budget[$name] * FILES + SLACK && ${!name} > (budget[$name] - 1) * FILES)) ||
            fail "$3 took ${!name} $name for $FILES files, and should take ${budget[$name]} each"
    done
}

each() {
    perl -MPOSIX -e "for (1..$FILES) { $1 }"
}

lower_files() {
    mkdir base/few
    for file in $(seq "$FILES"); do echo "$file" >"base/few/$file"; done
}

test_of_reading() { # as userns
    lower_files
    serve_traced
    # The listing says that the name is missing.
    costs 1 0 each '-e "merged/few/$_.missing" and die'
    # statx, and a list of attributes.
    costs 1 2 each 'stat "merged/few/$_" or die'
    # open, fstat, and pread until the end.
    costs 1 4 each 'POSIX::read(POSIX::open("merged/few/$_"), my $data, 9) > 0 or die'
}

test_of_merging() { # as userns
    mkdir -p {top,base}/few/{1..100}
    serve_traced
    # Each of two parts is opened, asked for its attributes and listed to the end, which takes two
    # calls on tmpfs. The top one gets a statx.
    costs 2 9 each '-e "merged/few/$_/missing" and die'
}

test_of_writing() { # as userns
    lower_files
    serve_traced
    mkdir merged/new
    # LOOKUP: statx. CREATE: statx, open, fstat. Two WRITEs, though each ends within a page: pwrite.
    costs 4 6 each 'my $new = POSIX::creat("merged/new/$_", 0644);
        POSIX::write($new, "x" x 10240, 10240) == 10240 or die for 1, 2'
    # One WRITE and one pwrite.
    costs 1 1 each 'POSIX::write(POSIX::open("merged/new/1", O_WRONLY), "y", 1) == 1 or die'
    # LOOKUP: statx. RENAME: statx of the new name, twice, and the rename.
    costs 2 4 each 'rename "merged/new/$_", "merged/new/$_.moved" or die'
    # GETATTR, since Perl looks first: fstat. UNLINK: the unlink. FORGET: close.
    costs 3 3 each 'unlink "merged/new/$_.moved" or die'
    # LOOKUP: statx in both layers, and a list of attributes. UNLINK: statx and a write for the
    # record, and a link to the whiteout. FORGET.
    mkdir merged/few/copied-up
    costs 3 6 each 'unlink "merged/few/$_" or die'
}
