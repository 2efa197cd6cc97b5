# shellcheck shell=bash
# check, on layers, live mounts and the store.

test_needless_whiteouts_and_leftovers() { # as root user
    local layers=(--lower base --upper up) view
    plyfs mount "${layers[@]}" merged
    rm merged/both merged/dir/file
    same "$(plyfs check merged)" ''
    plyfs unmount merged
    same "$(plyfs check "${layers[@]}")" ''

    rm base/dir/file
    echo half >'up.work/work/#1'
    exits 1 plyfs check "${layers[@]}" >found
    same "$(cut -d : -f 1 found)" "needless-whiteout dir/file
leftover $PWD/up.work/work/#1"
    same "$(plyfs check --repair --json "${layers[@]}" | jq -c '[.problems[].repaired]')" '[true,true]'
    same "$(find up up.work/work -not -type d)" up/both

    plyfs mount "${layers[@]}" merged
    rm base/both
    plyfs refresh merged
    view=$(tree_of merged && stat -c %y merged)
    contains "$(plyfs check --repair merged)" 'needless-whiteout both' repaired
    same "$(tree_of merged && stat -c %y merged)" "$view"
    same "$(find up -not -type d)" ''
    echo again >merged/both
}

test_broken_redirects_and_metacopy_files() { # as root
    local layers=(-o 'lowerdir=base,upperdir=up,workdir=work')
    mkdir up work
    mount -t overlay overlay "${layers[@]}" -o metacopy=on merged
    mv merged/dir merged/moved
    chmod 600 merged/both
    umount merged
    same "$(plyfs check "${layers[@]}")" ''
    mkdir aside
    mv base/* aside
    exits 1 plyfs check "${layers[@]}" >found
    contains "$(<found)" 'broken-redirect moved' 'unusable both' 'no lower layer has its data'
    exits 1 plyfs check --repair "${layers[@]}"
    mv aside/* base
    plyfs mount "${layers[@]}" -o metacopy=on merged
    same "$(cat merged/both merged/moved/file)" $'base\ndeep'
}

test_the_store() { # as user
    export PLYFS_STORE=$PWD/store
    plyfs image import dir:base one
    same "$(plyfs check)" ''
    local index=(store/indexes/*) blob=(store/layers/*.erofs)
    cp "${index[0]}" sound
    sed -i s/both/bath/ "${index[0]}"
    exits 1 plyfs check --image one >found
    contains "$(<found)" "${index[0]}"
    plyfs check --repair
    cmp sound "${index[0]}"
    sed -i s/deep/peed/ "${blob[0]}"
    exits 1 plyfs check --repair >found
    contains "$(<found)" "${blob[0]}" 'import the image again'
}
