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

test_a_folder_that_cannot_be_searched_lists_true_types() { # as root
    mkdir base/dir/sub
    ln -s file base/dir/link
    mkfifo base/dir/pipe
    chmod 744 base/dir
    chown "$PLAIN_UID" . merged /tmp/home
    as_user plyfs mount --lower base --upper upper merged
    list() {
        as_user python3 -c '
import os, sys
print(sorted((it.name, it.is_dir(follow_symlinks=False), it.is_symlink(), it.is_file(follow_symlinks=False), it.inode()) for it in os.scandir(sys.argv[1])))' "$1"
    }
    same "$(list merged/dir)" "$(list base/dir)"
}

# mount_with_failing CALLS PATH ARGUMENT...: the first such call on that path gives an I/O error.
mount_with_failing() {
    exits 1 strace -o trace -P "$PWD/$2" -e "inject=$1:error=EIO:when=1" plyfs mount "${@:3}" merged
    said 'Input/output error'
}

test_no_check_of_the_layers_passes_for_an_error() { # as root
    mount_with_failing flistxattr top -o oci_whiteouts=on --lower top --upper upper
    mkdir -p top/far/inside/upper
    mount_with_failing statx top/far --lower top --upper top/far/inside/upper
}
