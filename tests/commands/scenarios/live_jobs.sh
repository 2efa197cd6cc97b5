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
