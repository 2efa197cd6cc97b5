# shellcheck shell=bash disable=SC2016 # perl expands them
# No request does work without a bound, or leaves behind what it did in vain.

rename() {
    perl -e 'rename shift, shift or die "$!\n"' "$@"
}

test_a_large_lower_folder_is_left_to_mv() { # as root
    mount -t tmpfs --mkdir memory memory
    mkdir -p memory/lower/{many/sub,large}
    (cd memory/lower/many/sub && touch {1..4096})
    head -c 129M /dev/zero >memory/lower/large/one
    ln memory/lower/large/{one,two}
    plyfs mount --lower memory/lower --upper memory/upper merged
    for name in many large; do
        exits 18 rename merged/$name merged/new
    done
    same "$(ls -A memory/upper)" ''
    rm merged/large/{one,two}
    rename merged/large merged/new
}

test_a_failed_rename_gives_its_space_back() { # as root userns
    mount -t tmpfs -o size=1M --mkdir small small
    mkdir top/big
    head -c 2M /dev/urandom | split -b 100K - top/big/
    plyfs mount --lower top --upper small/upper merged
    exits 28 rename merged/big merged/new
    same "$(ls -A small/upper)" ''
    head -c 900K /dev/zero >merged/file
}

test_a_copy_up_ends_with_its_killed_caller() { # as root
    mount -t tmpfs --mkdir memory memory
    mkdir memory/lower
    head -c 40M /dev/zero >memory/lower/large
    plyfs mount --lower memory/lower --upper memory/upper merged
    # The server is held after its first stretch of the copy, until the caller has been killed.
    strace -f -p "$(status_of merged .pid)" -o trace -e copy_file_range,pwrite64 \
        -e inject=copy_file_range:delay_exit=60s:when=1 2>attached &
    local tracer=$!
    eventually grep -q attached attached
    chmod 600 merged/large &
    local caller=$!
    eventually grep -q copy_file_range trace
    kill -KILL $caller
    kill $tracer
    exits 137 wait $caller
    same "$(ls -A memory/upper) $(du -sm memory/upper.work/work | cut -f 1)" ' 0'
}

test_deleting_copies_nothing_under_writeback() { # as root user
    plyfs mount -o writeback --lower top --lower base --upper upper merged
    echo new >merged/next
    mv merged/next merged/dir/file
    rm merged/both
    same "$(status_of merged .copied_bytes)" 0
}

test_the_calls_for_a_deep_tree_follow_its_depth() { # as root
    perl -e 'for $layer (@ARGV) {
        mkdir $layer; chdir $layer;
        mkdir "d" and chdir "d" or die for 1 .. 400;
        open my $file, ">", "file"; print $file $layer;
        chdir "/tmp/case" }' top upper
    for command in diff check; do
        strace -f -e trace=%file -o calls plyfs $command --lower top --upper upper
        same "$(($(wc -l <calls) < 400 * 50))" 1
    done
}
