# shellcheck shell=bash
# Deletions as container tools mark them. fuse-overlayfs is the independent reader and writer.

mkdir upper work
layers=lowerdir=top:base,upperdir=upper,workdir=work

names() {
    (cd merged && find . -mindepth 1 -printf '%P\n' | sort | xargs)
}

# Both programs, on the layers as they are now, list exactly these names.
both_show() {
    local program
    for program in plyfs fuse-overlayfs; do
        if is_mounted merged; then plyfs unmount merged; fi
        "$program" -o "$layers" merged
        same "$program: $(names)" "$program: $1"
    done
    umount merged
}

# mark LAYER: hides a file, a folder and the contents of two more.
mark() {
    mkdir -p base/{gone,opaque,flagged} "$1"/{opaque,flagged}
    touch base/{file,gone/old,opaque/old,flagged/old}
    touch "$1"/{.wh.file,.wh.gone,opaque/.wh..wh..opq,opaque/new}
    setfattr -n user.fuseoverlayfs.opaque -v y "$1/flagged"
}

change_what_is_marked() {
    local name
    both_show "both dir dir/file flagged opaque opaque/new"
    plyfs -o "$layers" merged
    for name in file gone .wh.file opaque/old opaque/.wh..wh..opq flagged/old; do
        test ! -e "merged/$name"
    done
    echo again >merged/file
    mkdir merged/gone
    mv merged/opaque merged/moved
    rmdir merged/flagged
    both_show "both dir dir/file file gone moved moved/new"
    plyfs -o "$layers" merged
    same "$(<merged/file)" again
    rm -r merged/{file,gone,moved}
    both_show "both dir dir/file"
}

test_markers_in_a_lower() { # as root userns
    mark top
    change_what_is_marked
}

test_markers_in_the_upper() { # as root userns
    mark upper
    change_what_is_marked
}

test_renaming_and_linking_over_markers() { # as root userns
    mark upper
    touch base/linked upper/.wh.linked
    plyfs -o "$layers" merged
    mv merged/both merged/file
    mv merged/dir merged/gone
    ln merged/file merged/linked
    mv -T merged/opaque merged/flagged
    both_show "file flagged flagged/new gone gone/file linked"
}

test_folder_that_holds_only_markers() { # as root userns
    mkdir upper/dir
    touch upper/dir/.wh.file
    plyfs -o "$layers" merged
    rmdir merged/dir
    both_show both
}

test_opaque_root() { # as userns
    touch top/.wh..wh..opq
    plyfs -o "$layers" merged
    same "$(names)" both
    test ! -e merged/dir
    plyfs unmount merged
    touch upper/{.wh..wh..opq,own}
    plyfs -o "$layers" merged
    same "$(names)" own
    test ! -e merged/both
    mkdir merged/dir
    same "$(names)" "dir own"
}

# The OCI image specification: a whiteout applies to lower layers only.
test_whiteout_beside_its_name() { # as userns
    mkdir top/dir
    touch top/{.wh.both,.wh.dir,dir/new}
    plyfs -o "$layers" merged
    same "$(<merged/both)" top
    same "$(names)" "both dir dir/new"
}

test_switching_programs() { # as root userns user
    local writer
    mkdir base/{plyfs,fuse-overlayfs}
    touch base/{plyfs,fuse-overlayfs}/old base/{plyfs,fuse-overlayfs}.file
    for writer in fuse-overlayfs plyfs; do
        "$writer" -o "$layers,volatile" merged
        rm -r "merged/$writer" "merged/$writer.file"
        mkdir "merged/$writer"
        touch "merged/$writer/new"
        fusermount3 -u merged
    done
    plyfs -o "$layers" merged
    same "$(names)" "both dir dir/file fuse-overlayfs fuse-overlayfs/new plyfs plyfs/new"
    rm -r merged/fuse-overlayfs
    plyfs unmount merged
    fuse-overlayfs -o "$layers" merged
    same "$(names)" "both dir dir/file plyfs plyfs/new"
}

test_markers_cannot_be_forged() { # as root userns
    local key
    plyfs -o "$layers" merged
    exits 1 touch merged/.wh.both
    exits 1 mkdir merged/dir/.wh..wh..opq
    exits 1 ln -s x merged/.wh.dir
    exits 1 ln merged/both merged/.wh.dir
    exits 1 perl -e 'rename "merged/both", "merged/.wh.dir" or exit 1'
    for key in user.fuseoverlayfs.opaque user.overlay.opaque; do
        setfattr -n "$key" -v y merged/dir
        same "$(getfattr --only-values -n "$key" merged/dir)" y
    done
    both_show "both dir dir/file"
}

test_ordinary_names_elsewhere() { # as root
    touch top/.wh.dir
    plyfs mount --backend fuse -o "$layers" merged
    touch merged/.wh.both
    same "$(names)" ".wh.both .wh.dir both dir dir/file"
    plyfs unmount merged
    plyfs -o "$layers,oci_whiteouts=off" merged
    same "$(names)" ".wh.both .wh.dir both dir dir/file"
}
