# shellcheck shell=bash
# Two files never share an inode number, and a handle never comes to mean another file.

mount_layers() {
    plyfs mount --lower top --lower base --upper upper "$@" merged
}

# The numbers that more than one name has.
shared_numbers() {
    find merged -exec stat -c %i {} + | sort | uniq -d
}

test_a_new_link_to_a_copied_file_is_another_file() { # as root user
    mount_layers -o index=on
    echo new >merged/both
    plyfs unmount merged
    ln top/both top/link
    # Each in a mount of its own, so that neither is known when the other is looked up.
    local name numbers=()
    for name in both link; do
        mount_layers -o index=on
        numbers+=("$(stat -c %i merged/$name)")
        plyfs unmount merged
    done
    [[ ${numbers[0]} != "${numbers[1]}" ]]
}

test_two_redirects_to_one_folder_are_two_folders() { # as root
    mount_layers -o redirect_dir=on
    mv merged/dir merged/one
    plyfs unmount merged
    cp -a upper/one upper/two
    rm upper/dir
    mount_layers -o redirect_dir=on
    echo changed >merged/two/file
    same "$(cat merged/{dir,one,two}/file | xargs)" 'deep deep changed'
    same "$(shared_numbers)" ''
}

test_a_moved_copy_differs_from_its_uncovered_source() { # as root user
    mount_layers
    mv merged/both merged/moved
    plyfs unmount merged
    rm upper/both
    mount_layers
    same "$(shared_numbers)" ''
}

test_a_handle_goes_stale_with_its_file() { # as root
    # ext4 gives a freed inode to the next file.
    truncate -s 8M disk.img
    mkfs.ext4 -q disk.img
    mount --mkdir -o loop disk.img disk
    plyfs mount --lower top --upper disk/upper merged
    python3 -c '
import ctypes, errno, itertools, os
libc, mount = ctypes.CDLL(None, use_errno=True), os.open("merged", os.O_RDONLY)
handle = ctypes.create_string_buffer((128).to_bytes(4, "little"), 136)
open("merged/old", "w").close()
number = os.stat("merged/old").st_ino
assert libc.name_to_handle_at(mount, b"old", handle, ctypes.byref(ctypes.c_int()), 0) == 0
os.close(libc.open_by_handle_at(mount, handle, os.O_RDONLY))
os.unlink("merged/old")
for name in map("merged/{}".format, itertools.count()):
    open(name, "w").close()
    if os.stat(name).st_ino == number: break
    os.unlink(name)
assert (libc.open_by_handle_at(mount, handle, os.O_RDONLY), ctypes.get_errno()) == (-1, errno.ESTALE)'
}
