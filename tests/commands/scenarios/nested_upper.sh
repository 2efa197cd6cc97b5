# shellcheck shell=bash
# An upper on overlayfs, which takes no whiteout devices, or on NFS, which takes no flags for renames.

change() (
    cd "$1" || exit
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

# Runs a command for which renameat2 takes no flags, as on NFS.
with_plain_renames() {
    python3 -c '
import ctypes, errno, os, platform, struct, sys
call = {"x86_64": 316, "aarch64": 276}[platform.machine()]
load, equal, answer = 0x20, 0x15, 0x06
steps = [(load, 0, 0, 0), (equal, 0, 3, call), (load, 0, 0, 48), (equal, 1, 0, 0),
         (answer, 0, 0, 0x50000 | errno.EINVAL), (answer, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])' "$@"
}

test_an_upper_needs_no_flags_for_renames() { # as root userns
    mkdir -p base/{tree,gone}/sub
    touch base/{renamed,over,copied,tree/sub/file,gone/sub/file}
    cp -a base plain
    change plain
    with_plain_renames plyfs mount --lower base --upper upper merged
    change merged
    same "$(tree_of merged)" "$(tree_of plain)"
    plyfs unmount merged
    plyfs mount --backend kernel --lower base --upper upper merged
    same "$(tree_of merged)" "$(tree_of plain)"
}

test_a_rename_in_steps_survives_a_kill_at_each() { # as root
    local step=0 outcome=
    until [[ $outcome == renamed ]]; do
        rm -rf upper upper.work
        mkdir -p upper/dir
        echo one >upper/both
        echo two >upper/dir/file
        with_plain_renames plyfs mount --lower base --upper upper merged
        step=$((step + 1))
        strace -f -p "$(status_of merged .pid)" -o /dev/null -e renameat2 \
            -e inject=renameat2:signal=KILL:when=$step 2>attached &
        eventually grep -q attached attached
        perl -e 'rename "merged/both", "merged/dir/file" or exit 1' && outcome=renamed
        plyfs unmount merged
        wait
        rm attached
        with_plain_renames plyfs mount --lower base --upper upper merged
        [[ $(grep -r . merged | sort | xargs) =~ ^(merged/both:one\ merged/dir/file:two|merged/dir/file:one)$ ]]
        plyfs unmount merged
    done
    ((step > 5))
}
