# shellcheck shell=bash
# A layer whose meaning needs something that is off is refused by name.

test_redirect_that_is_not_followed() { # as root
    mkdir top/renamed
    setfattr -n trusted.overlay.redirect -v /dir top/renamed
    PLYFS_LOG_FILE=log plyfs mount --backend fuse --lower top --lower base -o redirect_dir=nofollow merged
    exits 1 cat merged/renamed/file
    said "Operation not permitted"
    contains "$(<log)" renamed redirect_dir=follow
    same "$(<merged/both)" top
}

test_metacopy_that_is_off() { # as root
    mkdir top/dir
    truncate --reference base/dir/file top/dir/file
    setfattr -n trusted.overlay.metacopy top/dir/file
    PLYFS_LOG_FILE=log plyfs mount --backend fuse --lower top --lower base merged
    exits 1 cat merged/dir/file
    said "Operation not permitted"
    contains "$(<log)" dir/file metacopy=on
    plyfs unmount merged
    plyfs mount --backend fuse --lower top --lower base -o metacopy=on merged
    same "$(<merged/dir/file)" deep
}

test_verity_is_never_pretended() { # as root
    local value
    for value in on require; do
        exits 1 plyfs mount --backend fuse --lower base -o "metacopy=on,verity=$value" merged
        said "verity=$value" "not supported"
        same "$(type_of merged)" ""
    done
}
