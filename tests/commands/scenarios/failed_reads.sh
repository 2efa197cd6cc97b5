# shellcheck shell=bash
# What cannot be read is never taken for missing, nor for something else.

test_refresh_reports_a_failed_lookup_and_cuts_nobody_off() { # as user
    mkdir base/dir/sub
    echo old >base/dir/sub/file
    plyfs mount --lower base --upper upper merged
    cd merged/dir/sub || return
    exec 3>>log
    cat file
    echo new >/tmp/case/base/dir/sub/file
    chmod 000 /tmp/case/base/dir
    exits 1 plyfs refresh /tmp/case/merged
    said dir/sub 'Permission denied'
    chmod 755 /tmp/case/base/dir
    plyfs refresh /tmp/case/merged
    echo kept >&3
    same "$(cat ./*)" $'new\nkept'
}
