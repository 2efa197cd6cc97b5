# shellcheck shell=bash
# The kernel backend, and falling back between backends.

test_kernel_backend_mounts() { # as root userns
    plyfs mount --backend kernel --lower top --lower base --upper upper -o nosuid,noexec,noatime merged
    same "$(type_of merged)" overlay
    contains "$(findmnt -no VFS-OPTIONS merged)" nosuid noexec noatime
    same "$(status_of merged '[.backend, .lowers, .upper, .pid]')" \
        "[\"kernel\",[\"$PWD/top\",\"$PWD/base\"],\"$PWD/upper\",null]"
    echo more >>merged/both
    plyfs unmount merged
    same "$(<upper/both)" $'top\nmore'
}

test_kernel_backend_takes_a_single_lower() { # as root userns
    mknod base/gone c 0 0
    plyfs mount --backend kernel --lower base merged
    same "$(ls merged)" $'both\ndir'
    same "$(status_of merged .lowers)" "[\"$PWD/base\"]"
    same "$(find /tmp -maxdepth 1 -name 'plyfs-*')" ""
}

test_kernel_backend_renames_a_lower_directory() { # as root
    plyfs mount --backend kernel --lower base --upper upper merged
    # Not mv, which would copy on EXDEV.
    perl -e 'rename "merged/dir", "merged/moved" or die $!'
    same "$(<merged/moved/file)" deep
}

test_kernel_backend_without_the_new_mount_api() { # as root userns
    mkdir 'a:b,c'
    touch 'a:b,c/odd'
    strace -o trace -e inject=fsopen:error=ENOSYS \
        plyfs mount --backend kernel --lower 'a:b,c' --lower base --upper upper -o ro merged
    grep '^mount("plyfs"' trace
    same "$(ls merged)" $'both\ndir\nodd'
    same "$(status_of merged .lowers[0])" "$PWD/a:b,c"
    exits 1 touch merged/new
    said Read-only
}

test_kernel_backend_stays_in_the_foreground() { # as root
    plyfs mount -f --backend kernel --lower top --lower base merged &
    eventually is_mounted merged
    kill -TERM $!
    wait $!
    same "$(type_of merged)" ""
    plyfs mount -f --backend kernel --lower top --lower base merged &
    eventually is_mounted merged
    eventually umount merged
    wait $!
}

test_kernel_backend_refuses_what_needs_real_root() { # as userns
    local option
    for option in index=on metacopy=on redirect_dir=on; do
        exits 1 plyfs mount --backend kernel --lower base --upper upper -o "$option" merged
        said "$option" "real root"
        same "$(type_of merged)$(find . -name 'upper*')" ""
    done
}

test_kernel_backend_notices_a_dropped_option() { # as root
    # ramfs has no file handles, so the kernel turns index off and mounts all the same.
    mount -t ramfs ramfs top
    exits 1 plyfs mount --backend kernel --lower top --upper upper -o index=on merged
    said index=on "turned that off"
    same "$(type_of merged)" ""
    plyfs mount --backend kernel --lower base --upper other -o index=on,metacopy=on,xino=on merged
    contains "$(findmnt -no FS-OPTIONS merged)" index=on metacopy=on
}

test_falls_back_to_the_kernel() { # as root userns
    break_fuse
    exits 0 plyfs mount --lower base --upper upper -o volatile merged
    said "using the kernel backend" /dev/fuse "Permission denied"
    same "$(type_of merged)" overlay
}

test_falls_back_when_the_fuse_mount_itself_fails() { # as root
    exits 0 env PATH=/tmp/bin /usr/bin/strace -f -o trace -e inject=mount:error=ENODEV \
        plyfs mount --lower base --upper upper -o volatile merged
    said "using the kernel backend"
    same "$(type_of merged)" overlay
}

test_falls_back_to_fuse() { # as user
    exits 0 plyfs mount --backend kernel,fuse --lower base --upper upper merged
    said "using the fuse backend" "needs root or a user namespace"
    same "$(type_of merged)" fuse.plyfs
}

test_fuse_takes_more_lowers_than_the_kernel() { # as root
    mkdir l{1..501}
    touch l501/last
    exits 0 plyfs mount --backend kernel,fuse -o "lowerdir=$(seq -s : -f l%g 501)" merged
    said "at most 500"
    same "$(ls merged)" last
}

test_no_backend_works() { # as root
    break_fuse
    chown "$PLAIN_UID" . merged
    exits 1 as_user plyfs mount --lower base --upper new/upper merged
    said "fuse backend failed" "kernel backend failed"
    test ! -e new
}
