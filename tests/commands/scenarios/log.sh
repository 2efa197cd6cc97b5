# shellcheck shell=bash
# What the server's log tells.

test_debug_tells_one_requests_story() { # as root
    local id story
    PLYFS_LOG=debug PLYFS_LOG_FILE=log plyfs mount --backend fuse --lower base --upper upper merged
    mv merged/dir/file merged/dir/moved
    exits 1 rmdir merged/dir
    echo private >merged/new
    setfattr -n user.note -v private merged/new
    same "$(<merged/new)" private
    id=$(grep -oP 'kind=rename \Kid=\d+ ' log | sort -u)
    story=$(grep -F " $id" log)
    contains "$story" "uid=$(id -u) " " node=" 'asked: Rename { name: "file"' \
        'copied up "dir/file"' "answered: Done"
    contains "$(grep kind=rmdir log)" '"dir"' "failed: Directory not empty"
    contains "$(grep kind=setxattr log)" 'value: 7 bytes'
    exits 1 grep private log
}

test_requests_are_not_logged_by_default() { # as root
    PLYFS_LOG_FILE=log plyfs mount --backend fuse --lower base --upper upper merged
    mv merged/dir/file merged/dir/moved
    exits 1 rmdir merged/dir
    exits 1 test -e log
}
