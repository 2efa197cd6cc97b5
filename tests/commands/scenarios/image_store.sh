#!/bin/bash
# The image store: names, sharing, pruning, and several or killed processes.
# shellcheck disable=SC2317  # Checks are called through their names.
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

pruned() {
    plyfs image prune --json | jq --compact-output '[.layers, .in_use]'
}

# Exporting checks each layer against its diff ID.
is_whole() {
    plyfs image export "$1" docker-archive:/dev/null
}

test_layers_are_shared_until_the_last_user_goes() { # as user
    same "$(plyfs image list)" "no images"
    same "$(pruned)" "[0,0]"
    [[ ! -e store ]]
    two_images
    plyfs image import oci:oci:one one
    same "$(listed one .shared_bytes)" 0
    local a
    a=$(digest_of a.tar.gz)
    rm "oci/blobs/${a/://}"
    same "$(plyfs image import oci:oci:two two)" "imported two: 2 layers, 1 new"
    a=$(digest_of a.tar)
    same "$(listed two .shared_bytes)" "$(du -cB1 "store/layers/${a#*:}".* | tail -1 | cut -f1)"
    contains "$(plyfs image list)" NAME SHARED one two "linux/$NATIVE"
    same "$(pruned)" "[0,0]"
    plyfs image remove one
    same "$(pruned)" "[1,0]"
    is_whole two
    exits 1 plyfs image remove absent two && said 'no image "absent"'
    same "$(pruned)" "[2,0]"
    same "$(find store -mindepth 2)" ""
}

test_an_index_built_on_a_stored_one_is_the_same() { # as user
    two_images
    image oci more a.tar.gz b.tar.gz c.tar.gz b.tar.gz
    plyfs image import --store replayed oci:oci:more more
    plyfs image import oci:oci:one app
    plyfs image import oci:oci:more app
    same "$(pruned)" "[0,0]"
    diff -r replayed/indexes store/indexes
}

test_names_as_people_type_them() { # as user
    local name
    for name in debian Debian debian:latest a/b:tag a a/../../b localhost:5000/app; do
        plyfs image import base "$name"
    done
    same "$(names)" "Debian a a/../../b a/b:tag debian localhost:5000/app"
    plyfs image remove debian:latest
    same "$(listed debian .name)" ""
    exits 1 plyfs image import base docker://debian && said "cannot name an image"
}

test_where_the_store_is() { # as user
    plyfs image import --store given base a
    same "$(names)" ""
    same "$(PLYFS_STORE=given names)" a
    PLYFS_STORE='' plyfs image import base b
    same "$(PLYFS_STORE=~/.local/share/plyfs names)" b
    same "$(stat -c %a given)" 700
    exits 1 plyfs image prune --store base && said "not an image store"
    echo "plyfs store 2" >given/version
    exits 1 plyfs image list --store given && said "version 2" "newer plyfs"
}

test_a_damaged_layer_is_noticed_and_replaced() { # as user
    layer a "file=$(seq 5000)"
    plyfs image import a.tar app
    local blob=(store/layers/*.erofs)
    echo damage | dd of="${blob[0]}" bs=1 seek=5000 conv=notrunc status=none
    exits 1 plyfs image export app oci-archive:out.tar && said "layer 1" damaged "${blob[0]}"
    [[ ! -e out.tar ]]
    : >"${blob[0]}"
    plyfs image import a.tar app
    is_whole app
}

test_prune_spares_a_mounted_image() { # as root
    two_images
    plyfs image import oci:oci:one app
    plyfs mount --backend fuse --image app merged
    plyfs image remove app
    same "$(pruned)" "[0,1]"
    same "$(cat merged/etc/* merged/b | xargs)" "a b"
    plyfs unmount merged
    is_freed() { [[ $(pruned) == "[2,0]" ]]; }
    eventually is_freed
}

test_several_processes_at_once() { # as user
    two_images
    local number jobs=()
    for number in 1 2 3 4; do
        for _ in 1 2 3; do
            plyfs image import oci:oci:one "one$number"
            is_whole "one$number"
            plyfs image remove "one$number"
            plyfs image prune
            plyfs image import oci:oci:two "two$number"
            plyfs image list
        done >/dev/null &
        jobs+=($!)
    done
    for number in "${jobs[@]}"; do wait "$number"; done
    same "$(names)" "two1 two2 two3 two4"
    is_whole two1
}

# survives_kills CHECK COMMAND...: kills it at each call that changes the store, in turn.
survives_kills() {
    local call status
    for ((call = 1; ; call++)); do
        rm -rf store
        [[ ! -e before ]] || cp -a before store
        status=0
        plyfs-faults kill-at "$call" --under "$PWD" -- "${@:2}" >/dev/null 2>&1 || status=$?
        [[ $status != 125 ]] || break
        same "$status" 137
        "$1"
    done
    ((call > 4)) || fail "only $call calls"
}

test_a_killed_import_leaves_the_old_image_or_the_new() { # as root
    two_images
    plyfs image import --store before oci:oci:one app
    local either
    either="$(id_at oci:oci:one) $(id_at oci:oci:two)"
    check() {
        is_whole app
        contains "$either" "$(listed app .id)"
        plyfs image import oci:oci:two app >/dev/null
        is_whole app
        same "$(ls -A store/tmp)" ""
    }
    survives_kills check plyfs image import oci:oci:two app
}

test_a_killed_first_import_leaves_a_usable_store() { # as root
    layer a file=a
    check() {
        plyfs image import a.tar app >/dev/null
        is_whole app
    }
    survives_kills check plyfs image import a.tar app
}

test_a_killed_prune_loses_nothing() { # as root
    two_images
    plyfs image import --store before oci:oci:one one
    plyfs image import --store before oci:oci:two two
    plyfs image remove --store before one
    check() {
        is_whole two
        plyfs image import oci:oci:one one >/dev/null
        is_whole one
    }
    survives_kills check plyfs image prune
}

# NFS grants an exclusive lock only on a file that is open for writing.
test_exclusive_locks_are_on_writable_files() { # as userns
    traced() { strace --follow-forks --decode-fds=path --trace openat,flock -A -o trace plyfs "$@"; }
    traced image import base app
    traced image export app oci:out
    traced vm-disk --image app --size 16M --format raw disks
    traced mount --backend kernel --image app merged
    plyfs unmount merged
    traced image remove app
    traced image prune
    awk '/openat.* = [0-9]+</ { flags[$NF] = $0 }
        /flock.*LOCK_EX/ { file = $2; gsub(/^flock\(|,$/, "", file); print file, flags[file] ~ /O_RDWR|O_WRONLY/ }' \
        trace >locks
    contains "$(<locks)" /out/ /disks/ /unpacked/ /indexes/
    same "$(grep -v ' 1$' locks || true)" ''
    same "$(find out disks store -name '.plyfs*')" ''
}

test_a_failure_to_look_is_not_absence() { # as root
    # failing PATH ERROR CALLS COMMAND...
    failing() { strace --follow-forks --trace-path "$1" --inject "$3:error=$2" -o /dev/null "${@:4}"; }
    plyfs image import base app
    local index=("$PWD"/store/indexes/*) before
    before=$(stat -c %i "${index[0]}")
    exits 1 failing "${index[0]}" EMFILE openat,open plyfs image import base app
    said 'Too many open files'
    same "$(stat -c %i "${index[0]}")" "$before"

    mkdir -p "store/unpacked/${index[0]##*/}/owned" disks
    exits 1 failing "${index[0]}" EIO statx plyfs image prune
    [[ -d store/unpacked/${index[0]##*/}/owned ]]

    echo state >disks/upper.ext4
    exits 1 failing "$PWD/disks/upper.ext4" EIO statx plyfs vm-disk --image app --size 16M disks
    same "$(head -c 5 disks/upper.ext4)" state
}
