# shellcheck shell=bash
# What is left when the upper's disk stops, and loses all that was not synced.

# new_disk TYPE
new_disk() {
    rm -f disk.img
    truncate -s 300M disk.img
    "mkfs.$1" -q disk.img
    mount --mkdir -o loop disk.img disk
}

mount_layers() {
    plyfs mount --lower "$PWD/top" --upper "$PWD/disk/upper" "$@" merged
}

cut_power() {
    xfs_io -x -c shutdown disk
    plyfs unmount merged
    eventually umount disk
    mount -o loop disk.img disk
    mount_layers
}

test_a_renamed_file_is_never_empty() { # as root
    for type in ext4 xfs; do
        new_disk $type
        mount_layers
        echo old >merged/own
        sync -f disk
        for name in both own free; do
            echo new >merged/next
            sync -f merged
            mv merged/next merged/$name
        done
        sync merged
        cut_power
        same "$type $(cat merged/{both,own,free} | xargs)" "$type new new new"
        plyfs unmount merged
        eventually umount disk
    done
}

test_a_synced_folder_holds_every_file_that_was_renamed_into_it() { # as root
    new_disk ext4
    mount_layers
    mkdir merged/{early,forgotten,busy}
    arrive() {
        echo new >merged/next
        sync -f merged
        mv merged/next "merged/$1/file"
    }
    arrive forgotten
    # The kernel forgets every file that is not in use.
    mount --internal-only -o remount merged
    sync merged/forgotten
    arrive early
    touch merged/busy/0
    python3 -c 'import os
for n in range(4200): os.rename(f"merged/busy/{n}", f"merged/busy/{n + 1}")'
    sync merged/early
    cut_power
    same "$(cat merged/{forgotten,early}/file | xargs)" 'new new'
}

test_a_synchronous_direct_write_is_on_the_disk() { # as root
    new_disk ext4
    mount_layers
    for engine in libaio psync; do
        head -c 16K /dev/zero >merged/$engine
        sync merged/$engine merged
    done
    for engine in psync libaio; do
        fio --name=write --filename=merged/$engine --size=16k --bs=4k --rw=write --ioengine=$engine \
            --direct=1 --sync=dsync --buffer_pattern='"x"' --invalidate=0 >/dev/null
    done
    cut_power
    same "$(cat merged/{libaio,psync} | tr -d '\0' | wc -c)" 32768
}

test_a_mount_on_a_failed_disk_is_unmounted() { # as root
    for backend in kernel fuse; do
        new_disk xfs
        mount_layers --backend $backend
        xfs_io -x -c shutdown disk
        plyfs status >/dev/null
        plyfs unmount merged
        same "$(type_of merged)" ''
        eventually umount disk
    done
}
