# shellcheck shell=bash
# An upper on kernel overlayfs, as in a container, which takes no whiteout devices.

change() (
    cd "$1"
    rm both dir/file
    mv renamed moved
    mv over copied
    mv tree dir/tree
    mkdir tree
    echo again >dir/file
    rm -r gone
)

test_an_upper_on_overlayfs_holds_deletions() { # as root userns
    local options=()
    [[ $IDENTITY == root ]] || options=(-o userxattr)
    mkdir -p outer/{lower,upper,work,view} base/{tree,gone}/sub
    touch base/{renamed,over,copied,tree/sub/file,gone/sub/file}
    mount -t overlay outer "${options[@]}" -o lowerdir=outer/lower,upperdir=outer/upper,workdir=outer/work outer/view
    cp -a base plain
    change plain
    plyfs mount --lower base --upper outer/view/upper merged
    change merged
    same "$(tree_of merged)" "$(tree_of plain)"
    plyfs unmount merged

    plyfs mount --lower outer/view/upper --lower base merged
    same "$(tree_of merged)" "$(tree_of plain)"
    plyfs unmount merged
    mount -t overlay kernel "${options[@]}" -o lowerdir=outer/view/upper:base merged
    same "$(tree_of merged)" "$(tree_of plain)"
    umount merged

    plyfs apply --lower base --upper outer/view/upper
    same "$(tree_of base)" "$(tree_of plain)"
}
