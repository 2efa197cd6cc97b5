# shellcheck shell=bash disable=SC2016 # inner shells expand them
# `apply`, `refresh` and `commit` on a mount that is in use: programs notice nothing.

mount_layers() {
    plyfs mount --lower top --lower base --upper upper "$@" merged
}

numbers() {
    find merged -exec stat -c '%n %i' {} + | sort
}

# Makes the kernel forget every file that is not in use.
forget() {
    mount --internal-only -o remount merged
}

test_inode_numbers_outlive_apply() { # as root
    ln -s both top/link
    mount_layers -o userxattr
    local round before
    for round in 1 2 3; do
        echo more | tee -a merged/{both,dir/file} >/dev/null
        touch -h merged/link
        mkdir merged/new$round
        touch merged/new$round/{1..9}
        before=$(numbers)
        forget
        plyfs apply merged >/dev/null
        same "$(numbers)" "$before"
        forget
        plyfs refresh merged
        same "$(numbers)" "$before"
        same "$(cut -d ' ' -f 2 <<<"$before" | sort | uniq -d)" ''
    done
}

test_no_descriptor_writes_to_the_lower() { # as root userns user
    mkdir -p upper/sub
    echo one >upper/first
    ln upper/first upper/sub/second
    mount_layers
    exec 3>>merged/first
    rm merged/first
    plyfs apply merged
    echo two >&3
    same "$(cat top/sub/second)" one
    same "$(cat merged/sub/second)" $'one\ntwo'
}

test_links_that_nobody_used_stay_one_file() { # as root user
    mkdir -p upper/sub
    echo one >upper/first
    ln upper/first upper/sub/second
    mount_layers
    ls merged/both
    plyfs apply merged
    echo two >>merged/first
    same "$(cat merged/sub/second)" $'one\ntwo'
    [[ merged/first -ef merged/sub/second ]]
}

# listed_across FOLDER COMMAND: the names of a listing, in the middle of which the command runs.
listed_across() {
    python3 -c '
import os, sys
for count, entry in enumerate(os.scandir(sys.argv[1])):
    print(entry.name)
    assert count != 10 or os.system(sys.argv[2] + " >/dev/null") == 0' "$@" | sort
}

test_a_listing_outlives_apply_and_refresh() { # as root user
    local long
    long=$(printf %0200d 0)
    touch top/m{100..399}"$long"
    mount_layers
    touch merged/a{100..299}"$long"
    rm merged/m{100..199}"$long"
    same "$(listed_across merged 'plyfs apply merged')" "$(ls merged)"
    mkdir merged/new
    touch merged/new/{100..399}"$long"
    same "$(listed_across merged/new 'plyfs apply merged')" "$(ls top/new)"
    # A name that is added meanwhile may or may not be listed.
    same "$(listed_across merged/new 'touch top/new/0a top/new/0b && plyfs refresh merged' | grep -v ^0)" \
        "$(printf '%s\n' {100..399}"$long")"
    [[ $(ls merged/new) == 0* ]]
}

test_apply_copies_no_removed_file() { # as root userns user
    mount_layers
    exec 3<merged/both 4<merged/dir/file
    rm merged/{both,dir/file}
    plyfs apply merged
    echo new >merged/both
    plyfs apply merged
    same "$(status_of merged .copied_bytes)" 0
    same "$(cat <&3) $(cat <&4) $(stat -Lc '%s %h' /dev/fd/3)" 'top deep 4 0'
}

# Mounts, and starts an apply whose answer is larger than a socket holds. Its id is left in $job.
start_long_apply() {
    mount -t tmpfs --mkdir memory memory
    mkdir -p memory/{lower,upper/new}
    (cd memory/upper/new && touch {1000..2499}"$(printf %0100d 0)")
    plyfs mount --lower memory/lower --upper memory/upper merged
    server=$(status_of merged .pid)
    plyfs apply merged --json >answer &
    job=$!
    until [[ -e memory/lower/new ]]; do :; done
}

applied_all() {
    wait "$job"
    same "$(find memory/lower -type f | wc -l)" 1500
    contains "$(<answer)" new/1000 new/2499
}

test_unmount_waits_for_apply() { # as root
    start_long_apply
    plyfs unmount merged
    same "$(ls -A memory/upper)" ''
    applied_all
}

test_a_signal_waits_for_apply() { # as root
    start_long_apply
    kill "$server"
    applied_all
    eventually has_exited "$server"
}

test_a_stopped_client_gets_its_answer_after_unmount() { # as root
    start_long_apply
    kill -STOP "$job"
    plyfs unmount merged
    kill -CONT "$job"
    applied_all
}
