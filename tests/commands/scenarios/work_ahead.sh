# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted code is Perl, or for the shell inside the view.
# What the server does before it is asked: the requests and calls that this may cost, where it stops,
# and that it never undoes a program's write.

# shellcheck source=tests/commands/harness/session.sh
. /tmp/tests/harness/session.sh
# shellcheck source=tests/commands/harness/workspaces.sh
. /tmp/tests/harness/workspaces.sh

# Other tests run beside these, so the server is told how many threads want to run.
pretend_runnable() {
    echo "0.00 0.00 0.00 $1/100 1" >loadavg
    mount --bind loadavg /proc/loadavg
}

# files FOLDERS FILES: base/tree/100/1000 and so on, each holding its own name.
files() {
    perl -e 'mkdir "base/tree"; for $dir (100 .. 99 + $ARGV[0]) { mkdir "base/tree/$dir";
        for (1000 .. 999 + $ARGV[1]) { open F, ">base/tree/$dir/$_" or die; print F "$dir/$_\n" } }' "$@"
}

at_most() {
    (($2 <= $3)) || fail "$2 $1, and the budget is $3"
}

# requests KIND COMMAND...: how many of that kind COMMAND sends under run.
requests() {
    (cd base && PLYFS_LOG=info plyfs run --backend fuse -- "${@:2}" 2>&1 >/dev/null) |
        sed -n 's/.*requests: //p' | jq -e ".$1 // 0"
}

# The calls by which plyfs finds and opens files while COMMAND runs.
calls() {
    (cd base && strace -f -qq -o ../calls -e trace=statx,openat2,getdents64,pread64,pwrite64 \
        plyfs run --backend fuse -- "$@" &>/dev/null)
    grep -cE '^[0-9]+ +(statx|openat2|getdents64|pread64|pwrite64)\(' calls
}

SCAN='for $dir (100 .. 139) { -s "tree/$dir/$_" == 9 or die for 1000 .. 1024 }'

test_a_scan_has_its_folders_listed() { # as root userns user
    files 40 25
    # Each folder, the first file in it, and those that show that this is a scan. Without a listing
    # it would be 1,000 more.
    at_most lookups $(($(requests lookup perl -e "$SCAN") - $(requests lookup perl -e 1))) 250
    # A statx for each file, and a dozen calls for each folder.
    at_most calls $(($(calls perl -e "$SCAN") - $(calls perl -e 1))) 2000
}

test_a_few_names_have_no_folder_listed() { # as root user
    files 40 100
    same "$(requests readdirplus perl -e '-s "tree/100/$_" or die for 1000 .. 1015')" 0
    same "$(requests readdirplus perl -e '-s "tree/$_/1000" or die for 100 .. 139')" 0
}

test_a_server_that_is_killed_while_it_lists_leaves_nothing_hanging() { # as root user
    files 100 50
    cd base || exit
    local server
    for _ in {1..5}; do
        begin_run plyfs run
        server=$(grep -lx lister /proc/[0-9]*/task/*/comm | cut -d / -f 3 | uniq)
        echo "perl -le '\$| = 1; for \$dir (100 .. 199) { print q(begun) if \$dir == 110;
            stat qq(tree/\$dir/\$_) for 1000 .. 1049 }'; exit" >&"$to_run"
        read -r _ <&"$from_run"
        kill -KILL "$server"
        wait "$run_pid" || true
        eventually test ! -e "/proc/$server"
    done
}

has_no_thread() {
    ! grep -qx "$2" "/proc/$1"/task/*/comm
}

# How often a workspace's server answers a command that looks at 200 files which the last one read.
answers_after_reading() {
    local server
    files 1 200
    cd base || exit
    step warm 'perl -e 1 && ls -r tree/100/* | xargs cat'
    server=$(server_of warm)
    # The thread starts just after the step has ended.
    step warm true
    eventually has_no_thread "$server" restat
    strace -f -p "$server" -o ../trace -e writev 2>../attached &
    eventually grep -q attached ../attached
    step warm 'perl -e "-s qq(tree/100/\$_) or die for 1000 .. 1199"'
    answers=$(grep -c 'writev(' ../trace)
}

test_a_workspace_fetches_what_reading_has_made_the_kernel_drop() { # as root userns
    pretend_runnable 1
    answers_after_reading
    at_most answers "$answers" 60
}

test_a_workspace_fetches_nothing_on_a_busy_machine() { # as root
    pretend_runnable 1000
    answers_after_reading
    ((answers >= 200)) || fail "only $answers files were left to fetch"
}

mount_tree() {
    plyfs mount --backend fuse --lower base --upper upper merged
    ls merged/tree/100 >/dev/null
}

reads() {
    status_of merged '.requests.read // 0'
}

# The threads of the server with this name.
threads() {
    grep -lx "$1" "/proc/$(status_of merged .pid)"/task/*/comm | cut -d / -f 5
}

# The pauses let the server keep ahead, however busy the machine is.
read_slowly() {
    perl -e 'for (@ARGV) { open F, "merged/tree/100/$_" or die; sysread F, $text, 9;
        $text eq "100/$_\n" or die; select undef, undef, undef, 0.005 }' "$@"
}

test_files_that_are_read_in_order_are_pushed() { # as root userns
    pretend_runnable 1
    files 1 600
    mount_tree
    read_slowly {1000..1199}
    # Five to see the order, and two each time that the credit has run out.
    at_most reads "$(reads)" 50
    # The rest of the credit, which is 256 files at most, is all that is read in vain.
    sleep 0.2
    at_most descriptors "$(status_of merged .descriptors)" 470
    diff -r base/tree merged/tree
}

test_nothing_is_pushed_for_scattered_reads() { # as root
    pretend_runnable 1
    files 1 200
    mount_tree
    read_slowly {1000..1199..4}
    same "$(reads)" 50
}

test_nothing_is_pushed_on_a_busy_machine() { # as root
    pretend_runnable 9999
    files 1 50
    mount_tree
    read_slowly {1000..1049}
    same "$(reads)" 50
}

# Holds the first push back for a second, just as it is to enter the kernel. It is that of $pushed.
hold_a_push() {
    strace -p "$(threads readahead)" -y -o trace -e writev,pread64 \
        -e inject=writev:delay_enter=1s:when=1 2>attached &
    eventually grep -q attached attached
    read_slowly {1000..1004}
    eventually grep -q writev trace
    pushed=$(grep -om1 'tree/100/[0-9]*' trace)
}

after_the_push() {
    eventually grep -q DELAYED trace
    same "$(<"merged/$pushed")" "$1"
}

test_a_push_undoes_no_write_to_a_mapping() { # as root
    pretend_runnable 1
    files 1 50
    mount_tree
    hold_a_push
    python3 -c 'import mmap, sys, time
file = open(sys.argv[1], "r+b"); pages = mmap.mmap(file.fileno(), 0); pages[:3] = b"new"; time.sleep(1.5)' \
        "merged/$pushed"
    after_the_push "new/${pushed##*/}"
    same "$(<"upper/$pushed")" "new/${pushed##*/}"
}

test_a_push_undoes_no_write() { # as root
    pretend_runnable 1
    files 1 50
    mount_tree
    hold_a_push
    printf new 1<>"merged/$pushed"
    after_the_push "new/${pushed##*/}"
}

test_a_push_undoes_no_truncation() { # as root
    pretend_runnable 1
    files 1 50
    mount_tree
    hold_a_push
    truncate -s 3 "merged/$pushed"
    after_the_push 100
}

test_a_push_undoes_no_refresh() { # as root
    pretend_runnable 1
    files 1 50
    mount_tree
    hold_a_push
    printf new 1<>"base/$pushed"
    plyfs refresh merged
    after_the_push "new/${pushed##*/}"
}

test_nothing_is_pushed_over_a_file_that_was_written_and_applied() { # as root
    pretend_runnable 1
    files 1 14
    mount_tree
    # The kernel has this page, though it has never read it.
    head -c 4096 /dev/zero 1<>merged/tree/100/1010
    plyfs apply merged >/dev/null
    strace -p "$(threads readahead)" -y -o trace -e pread64 2>attached &
    eventually grep -q attached attached
    ls merged/tree/100 >/dev/null
    read_slowly {1000..1004}
    eventually grep -q tree/100/1012 trace
    sleep 0.2
    same "$(grep -c tree/100/1010 trace)" 0
}

is_clean() {
    [[ ! $(find /tmp -maxdepth 1 -name 'plyfs-run-*') ]]
}

test_many_discarded_changes_are_removed_after_run_has_ended() { # as root user
    cd base || exit
    exits 0 plyfs run -- touch {1..100}
    said '100 changes discarded'
    eventually is_clean
}
