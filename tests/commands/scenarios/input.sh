# shellcheck shell=bash
# Bad input is refused with its path and cause and touches nothing. Odd but good input works.

# refused 'PART|PART...' ARGUMENT...: holds for each backend, and none falls back to another.
refused() {
    local parts backends before
    IFS='|' read -ra parts <<<"$1"
    before=$(find . -printf '%p %y %m\n' | sort && findmnt)
    for backends in fuse,kernel kernel,fuse; do
        exits 1 plyfs mount --backend "$backends" "${@:2}"
        said "${parts[@]}"
        exits 1 grep backend <<<"$(</tmp/home/stderr)"
        same "$(find . -printf '%p %y %m\n' | sort && findmnt)" "$before"
    done
}

test_missing_things() { # as root user
    refused 'lower layer "absent"|does not exist' --lower absent --upper upper merged
    refused 'upper layer "absent"|does not exist' -o lowerdir=base,upperdir=absent merged
    refused 'work folder "absent"|does not exist' --lower base --upper upper -o workdir=absent merged
    refused 'mountpoint "absent"|does not exist' --lower base --upper upper absent
    refused 'no lower layer|--lower' --upper upper merged
    ln -s absent dangling
    refused 'dangling|does not exist' --lower base --upper dangling merged
}

test_file_as_a_folder() { # as root user
    touch file
    refused '"file" is not a directory' --lower file merged
    refused '"file" is not a directory' --lower base --upper file merged
    refused '"file" is not a directory' --lower base --upper upper file
}

test_no_access() { # as user
    refused '/root|cannot be read|Permission denied' --lower /root merged
    refused '/usr/upper|cannot be created' --lower base --upper /usr/upper merged
}

test_upper_and_work_apart() { # as root userns
    mkdir other bound
    mount -t tmpfs tmpfs other
    mount --bind bound bound
    refused "$PWD/upper|$PWD/other|different filesystems" --lower base --upper upper -o workdir=other merged
    refused "$PWD/bound|different mounts" --lower base --upper upper -o workdir=bound merged
}

test_overlapping_layers() { # as root userns
    refused "upper layer|$PWD/base/new|inside lower layer" --lower base --upper base/new merged
    refused "lower layer|inside upper layer" --lower base/dir --upper base merged
    refused "lower layer|inside lower layer" --lower base --lower base/dir merged
    refused "work folder|inside upper layer" -o lowerdir=top,upperdir=base,workdir=base/dir merged
    refused "same folder" --lower base --upper base/ merged
    mkdir alias
    mount --bind base alias
    refused "inside lower layer" --lower base --upper alias/new merged
}

test_upper_in_use_by_a_server() { # as root
    mkdir second
    plyfs mount --lower base --upper upper merged
    refused "$PWD/upper|in use" --lower top --upper upper second
    echo fine >merged/new
}

test_upper_in_use_by_the_kernel() { # as root userns
    local prefix
    mkdir second upper work
    for prefix in "$PWD/" ""; do
        mount -t overlay overlay -o "userxattr,lowerdir=base,upperdir=${prefix}upper,workdir=${prefix}work" merged
        refused "$PWD/upper|in use|$PWD/merged" --lower top --upper upper second
        umount merged
    done
    plyfs mount --lower top --upper upper second
}

test_upper_without_xattrs() { # as root userns
    mkdir ram
    mount -t ramfs ramfs ram
    refused "$PWD/ram/new/upper|attributes" --lower base --upper ram/new/upper merged
}

test_upper_left_by_a_volatile_mount() { # as root
    plyfs mount --lower base --upper upper -o volatile merged
    plyfs unmount merged
    refused "volatile|$PWD/upper.work" --lower base --upper upper merged
}

test_work_folder_of_a_newer_program() { # as user
    mkdir -p upper upper.work/work/incompat/future
    exits 1 plyfs mount --backend fuse --lower base --upper upper merged
    said incompat/future "does not know"
}

test_layer_in_a_newer_portable_format() { # as user
    setfattr -n user.overlay.plyfs.portable -v 2 base
    exits 1 plyfs mount --backend fuse --lower base merged
    said "version 2" "newer plyfs"
}

test_bad_options() { # as user
    refused '"lowerdri"|did you mean "lowerdir"' -o lowerdri=base merged
    refused 'did you mean "redirect_dir"' --lower base -o redirect-dir=on merged
    refused 'did you mean "upperdir"' --lower base -o upper=top merged
    refused 'index=yes|on, off' --lower base -o index=yes merged
    refused 'nfs_export=on|not supported' --lower base -o nfs_export=on merged
    refused 'metacopy=on|redirect_dir=off' --lower base --upper upper -o metacopy=on,redirect_dir=off merged
    refused '--lower|lowerdir=' --lower base -o lowerdir=top merged
}

test_odd_paths_just_work() { # as root userns
    local backend odd=$'a b:c,d\\e\xff' escaped=$'a b\\:c\\,d\\\\e\xff' long
    long=$(printf 'x%.0s' {1..250})
    mkdir -p "$odd" "$odd.upper" "$odd.work" "on $odd" "$long/$long"
    touch "$odd/odd" "$long/$long/long"
    ln -s base link
    for backend in fuse kernel; do
        plyfs mount --backend "$backend" -o ",lowerdir=$escaped/:./link/:$long/$long,," -o "" \
            -o "upperdir=$escaped.upper/,workdir=top/../$escaped.work," "on $odd/"
        touch "on $odd/$backend"
        same "$(status_of "on $odd" '.lowers[1], (.lowers | length)')" "$PWD/base"$'\n3'
        (cd "on $odd" && ls odd long dir/file)
        plyfs unmount --sync "on $odd"
        test -f "$odd.upper/$backend"
    done
}

test_mounting_over_its_own_lower() { # as root userns user
    plyfs mount --lower base --upper upper base
    echo new >base/dir/file
    same "$(<base/dir/file)" new
    plyfs unmount base
    same "$(<base/dir/file)" deep
}
