# shellcheck shell=bash
# run --apply and run --memory.

test_only_success_is_applied() { # as root user
    local backend script='rm -r dir; echo new >>both; mkdir out; mv both out' before
    cp -a base expected
    (cd expected && sh -c "$script")
    before=$(tree_of base)
    for backend in '--backend=fuse' '--backend=kernel' '--memory=1M'; do
        cp -a base real
        exits 3 plyfs run "$backend" --lower real --apply -- sh -c "$script; exit 3"
        said discarded
        same "$(tree_of real)" "$before"
        exits 0 plyfs run "$backend" --lower real --apply -- sh -c "$script"
        said 'D  dir/' applied
        same "$(tree_of real)" "$(tree_of expected)"
        rm -r real
    done
    same "$(find /tmp -maxdepth 1 -name 'plyfs-run-*')" ''
}

test_a_real_change_meanwhile_stops_it() { # as root user
    local place kept
    mkfifo ready go
    for place in '--backend=fuse' '--memory=1M'; do
        cp -a base real
        (read -r <ready && echo theirs >real/both && echo >go) &
        exits 125 plyfs run "$place" --lower real --allow ready --allow go --apply -- \
            sh -c 'echo ours >both; rm dir/file; echo >../ready; read -r _ <../go'
        said 'applied nothing' $'\n  both'
        same "$(cat real/both real/dir/file)" $'theirs\ndeep'
        kept=$(sed -n 's/.*kept in \([^;]*\);.*/\1/p' /tmp/home/stderr)
        same "$(plyfs apply --force --lower real --upper "$kept")" $'M  both\nD  dir/file'
        same "$(<real/both)" ours
        rm -r real
    done
}

is_applying() {
    [[ $(compgen -G '/tmp/plyfs-run-*/outside') && ! $(compgen -G '/tmp/plyfs-run-*/disposable') ]]
}

test_a_killed_apply_can_be_finished() { # as user
    local kept
    # The apply waits for its turn.
    exec 7<base
    flock 7
    plyfs run --apply --lower base -- sh -c 'rm both; touch new' 7<&- &
    eventually is_applying
    kill -KILL $!
    exits 137 wait $!
    exec 7<&-
    plyfs run --lower top -- true
    kept=$(echo /tmp/plyfs-run-*/outside)
    plyfs apply --lower / --upper "$kept/upper" -o "workdir=$kept/work"
    same "$(ls base)" $'dir\nnew'
}

test_memory_says_what_ran_out() { # as root user
    cd base || return
    same "$(plyfs run --memory 1.5MiB -- stat -f -c '%b * %S' . | xargs expr)" 1572864
    exits 1 plyfs run --memory 1M -- dd if=/dev/zero of=big bs=1M count=2
    said 'ran out of bytes' --memory
    exits 1 plyfs run --memory 1M --inodes 20 -- touch file{1..40}
    said 'ran out of inodes' '--inodes above 20' 'A  file20'
    exits 2 plyfs run --memory 0 -- true
    exits 2 plyfs run --inodes 20 -- true
    exits 2 plyfs run --memory 1M --upper ../up -- true
}
