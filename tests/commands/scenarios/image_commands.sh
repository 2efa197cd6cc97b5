#!/bin/bash
# `image inspect`, `tag`, `history` and `diff`, `commit --change`, and the indexes that commits patch.
# shellcheck disable=SC2016 # the instructions expand them
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

test_inspect_and_tag() { # as user
    two_images
    plyfs image import oci:oci:one one
    plyfs image tag one team/app:1
    same "$(plyfs image inspect --json team/app:1 | jq -c '[.id, .config.Env, .layers]')" \
        "$(skopeo inspect --config oci:oci:one | jq -c "[\"$(id_at oci:oci:one)\", .config.Env, .rootfs.diff_ids]")"
    plyfs image remove one && plyfs image prune
    plyfs check
    exits 1 plyfs image tag absent new && said 'no image "absent"'
    exits 1 plyfs image tag team/app:1 'no good' && said 'cannot name'
    same "$(names)" team/app:1
    plyfs commit --image team/app:1 --change $'LABEL a=\e[2J' odd
    contains "$(plyfs image inspect odd)" 'Env           A=b' 'Labels        a=\u{1b}[2J'
    contains "$(plyfs image history odd)" 'LABEL a=\u{1b}[2J'
}

test_each_step_has_its_entry_in_the_history() { # as user
    two_images
    plyfs image import oci:oci:one one
    plyfs commit --image one --lower top --message 'copy top' --change 'ENV A=$A:c' --change 'cmd run' app
    plyfs commit --image app --change 'USER 5' app
    plyfs image export app oci:out:app
    same "$(skopeo inspect --config oci:out:app | jq -c '[.history[] | [.created_by, .empty_layer]], .config')" \
        '[[null,null],[null,null],["copy top",null],["ENV A=$A:c",true],["CMD run",true],["USER 5",true]]
{"User":"5","Env":["A=b:c"],"Cmd":["/bin/sh","-c","run"]}'
    same "$(plyfs image history --json app | jq -c '[.[].layer] | reverse')" "$(listed app '.layers + [null, null, null]')"
    plyfs commit --image app --change 'EXPOSE 7-8/UDP' app
    same "$(plyfs image inspect --json app | jq -c .config.ExposedPorts)" '{"7/udp":{},"8/udp":{}}'
}

test_a_bad_instruction_changes_nothing() { # as user
    plyfs image import base one
    local before bad
    before=$(tree_of store)
    for bad in 'RUN make|one of ENV' 'ENV|argument' 'ENV A|NAME=VALUE' 'ENV A="b|not closed' "CMD ['a']|JSON" \
        'EXPOSE 70000|65535' 'EXPOSE 80/ftp|/udp' 'VOLUME data|absolute' 'STOPSIGNAL SIGNOPE|SIGTERM' 'USER a b|GROUP'; do
        exits 2 plyfs commit --image one --lower top --change "${bad%|*}" two && said "${bad#*|}"
    done
    exits 1 plyfs commit --image one --lower top --change 'EXPOSE $NONE:1' two && said EXPOSE 65535
    same "$(tree_of store)" "$before"
}

test_a_commit_builds_on_the_image_that_was_mounted() { # as user
    plyfs image import base app
    plyfs mount --image app --upper upper merged
    plyfs commit --image app --change 'USER other' app
    : >merged/new
    plyfs commit --change 'ENV A=1' merged app
    same "$(plyfs image inspect --json app | jq -c .config)" '{"Env":["A=1"]}'
}

test_diff_says_what_one_image_changes_in_another() { # as user
    layer a same=1 edited=1 mode=1 gone/deep/file=1 kind=1
    layer b same=1 edited=2 mode=1 new/file=1 kind/file=1
    chmod +x b.d/mode
    local name
    for name in a b; do
        find $name.d -exec touch --date @0 {} +
        plyfs image import $name.d $name
    done
    same "$(plyfs image diff b a)" $'M  edited\nD  gone/\nM  kind/\nA  kind/file\nm  mode\nA  new/\nA  new/file'
    same "$(plyfs image diff --json a b | jq -c '.changes[-1]')" '{"is_dir":true,"kind":"deleted","path":"new"}'
    same "$(plyfs image diff a a)" ''
}

# The image `large`, with COUNT folders of 200 files.
import_large() {
    local folder
    for folder in $(seq "$1"); do
        mkdir -p "large/$folder/inner" && (cd "large/$folder" && touch inner/file {1..200})
    done
    echo linked >large/1/first && ln -f large/1/first large/2/inner/second
    plyfs image import large large
}

test_a_small_commit_costs_the_same_on_any_image() { # as user
    local count
    for count in 10 100; do
        import_large $count
        strace -f -o calls plyfs commit --image large --lower top next
        grep -c 'pread64(\|write64(\| write(' calls >>counts
    done
    (($(tail -n 1 counts) < $(head -n 1 counts) + 20)) || fail "the reads and writes grew: $(xargs <counts)"
    same "$(find store/indexes -name '*.patch' -size -17k | wc -l)" 2
}

# The kernel's overlay, which makes the same changes on the plain folder, says what is right.
test_patched_indexes_show_the_right_tree() { # as root
    import_large 10
    mkdir oracle all all.work
    mount -t overlay -o lowerdir=large,upperdir=all,workdir=all.work,index=on overlay oracle
    local edit number=0
    for edit in 'echo 1 >3/inner/new' 'rm 4/7 && chmod 700 5' 'rm -r 6 && echo file >6' 'rm 7/1 && mkdir -p 7/1/a/b' \
        'echo 2 >a && ln a 3/b && ln -s a c' 'rm -r 3/inner && mkdir 3/inner' 'mv 8 moved && chown 5 9/9' \
        'rm a' 'echo 3 >>10/inner/file' 'rm -r 2' 'mkdir many && cd many && seq 4000 | xargs touch' 'rm many/5'; do
        plyfs mount --image large --upper "upper$((++number))" merged
        (cd merged && eval "$edit") && (cd oracle && eval "$edit")
        plyfs commit merged large && plyfs unmount merged
        plyfs image prune
        find store/indexes -name '*.patch' | wc -l >>patches
        plyfs check
        plyfs mount --image large merged
        diff <(tree_of oracle) <(tree_of merged)
        diff <(cd oracle && find . ! -type d -printf '%p %U %n\n' | sort) <(cd merged && find . ! -type d -printf '%p %U %n\n' | sort)
        plyfs unmount merged
    done
    # A lost hard link, and a patch that has grown, each give a whole index.
    same "$(xargs <patches)" '1 1 1 1 1 1 1 0 1 0 0 1'

    plyfs vm-disk --image large --format raw --size 16M vm
    mount -t erofs -o loop,ro vm/lower.raw merged
    diff <(tree_of oracle) <(tree_of merged)
    umount merged
    exits 0 plyfs mount --backend kernel --image large --upper last merged
    same "$(</tmp/home/stderr)" ''
    diff <(tree_of oracle) <(tree_of merged)
}

test_a_patch_keeps_its_base() { # as user
    import_large 10
    plyfs commit --image large --lower top large
    plyfs mount --image large merged
    plyfs image tag large kept && plyfs image remove large && plyfs image prune
    truncate -s 5000 store/indexes/*.erofs
    exits 1 plyfs check
    plyfs check --repair && plyfs check
    plyfs unmount merged
    plyfs commit --image kept --lower base kept
    plyfs mount --image kept merged
    plyfs image remove kept && plyfs image prune
    same "$(find store/indexes -type f | wc -l) $(cat merged/1/first)" '2 linked'
    plyfs unmount merged
    plyfs image prune
    same "$(find store/{indexes,layers} -type f)" ''
}
