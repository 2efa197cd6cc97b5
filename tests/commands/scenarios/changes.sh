# shellcheck shell=bash
# diff, apply and refresh.

LAYERS=(--lower project --upper up)

make_project() {
    mkdir -p project/{src/deep,docs,gone/inner,was-dir}
    seq 1 30 >project/src/main.c
    local name
    for name in src/deep/a src/deep/b docs/guide gone/inner/x was-dir/y was-file old same tool doomed; do
        echo "this is $name" >"project/$name"
    done
    printf 'one\rline\r\nno end' >project/endings
    : >project/empty
    ln -s old project/link
}

edit() (
    cd "$1" || exit
    sed -i 's/^15$/fifteen/' src/main.c
    mv old new
    rm -r doomed gone empty
    chmod +x tool
    chmod +x same
    chmod -x same
    echo fresh >added
)

EDITS='A  added
D  doomed
D  empty
D  gone/
R  old -> new
M  src/main.c
m  tool'

# Names, types, modes and contents of a copy of the project after the given functions changed it.
expected_tree() {
    cp -a project expected
    for step; do "$step" expected; done
    tree_of expected
}

test_diff_lists_what_changed() { # as root userns user
    make_project
    plyfs mount "${LAYERS[@]}" merged
    same "$(plyfs diff merged)" ''
    edit merged
    same "$(plyfs diff merged)" "$EDITS"
    same "$(plyfs diff merged --json | jq -c '.changes[4]')" \
        '{"from":"old","is_dir":false,"kind":"renamed","path":"new"}'
    plyfs unmount merged
    rm -r up.work
    local before
    before=$(find . -printf '%p %C@\n')
    same "$(plyfs diff "${LAYERS[@]}")" "$EDITS"
    same "$(plyfs apply --dry-run "${LAYERS[@]}")" "$EDITS"
    same "$(find . -printf '%p %C@\n')" "$before"
}

test_odd_names_are_inert() { # as user
    plyfs mount --lower top --upper up merged
    touch merged/$'\e[2J\n\xff' 'merged/a -> b'
    same "$(plyfs diff merged)" 'A  \u{1b}[2J\n\xff
A  a -\x3e b'
    cmp <(plyfs diff -z merged) <(printf 'A  \e[2J\n\xff\0A  a -> b\0')
}

edit_more() (
    cd "$1" || exit
    mv src/deep src/moved
    echo more >>src/moved/a
    printf 'one\rline\r\nstill no end' >endings
    ln -sfn new link
    echo odd >$'with space\t"\xc3\xa9'
    : >also-empty
    mkdir -p brand/new
    echo text >brand/new/file
)

change_types() (
    cd "$1" || exit
    rm -r was-dir was-file
    echo file >was-dir
    mkdir was-file
    echo inner >was-file/inner
    ln -sf guide same
)

test_git_and_patch_accept_the_patch() { # as user
    umask 022
    make_project
    plyfs mount "${LAYERS[@]}" merged
    edit merged
    edit_more merged
    cp -a project by-patch
    plyfs diff --patch merged | patch --directory by-patch -p1 --force
    same "$(tree_of by-patch)" "$(tree_of merged)"

    change_types merged
    printf '\0' >merged/binary
    plyfs diff --patch merged >edits.diff
    contains "$(<edits.diff)" 'rename to src/moved/b'
    cp -a project by-git
    git -C by-git apply <edits.diff
    same "$(tree_of by-git)" "$(tree_of merged)"
}

test_the_patch_carries_binary_files() { # as user
    local name
    mkdir project
    for name in changed deleted moved moved-and-changed to-text mode; do
        { printf '\0' && head -c 3001 /dev/urandom; } >project/$name
    done
    echo text >project/to-binary
    plyfs mount "${LAYERS[@]}" merged
    (
        cd merged || exit
        head -c 300000 /dev/urandom | tee -a changed moved-and-changed to-binary >'new file'
        mv moved there && mv moved-and-changed elsewhere
        rm deleted
        echo text >to-text
        chmod +x mode to-binary
    )
    plyfs diff --patch merged >edits.diff
    cp -a project by-git
    git -C by-git apply <edits.diff
    same "$(tree_of by-git)" "$(tree_of merged)"
    git -C by-git apply --reverse <edits.diff
    same "$(tree_of by-git | grep -v ' f ')" "$(tree_of project | grep -v ' f ')"

    truncate -s 1G merged/huge
    plyfs diff --patch merged >edits.diff
    exits 1 git -C by-git apply <edits.diff && said huge
}

test_the_kernels_uppers_need_no_options() { # as root
    local options
    for options in redirect_dir=on,metacopy=on userxattr; do
        make_project
        mkdir up work
        mount -t overlay overlay -o "lowerdir=$PWD/project,upperdir=$PWD/up,workdir=$PWD/work,$options" merged
        edit merged
        same "$(plyfs diff merged)" "$EDITS"
        rm -r merged/docs
        mkdir merged/docs
        mv merged/src/deep merged/moved
        exits 1 plyfs apply merged
        said unmount
        exits 1 plyfs refresh merged
        said '--backend fuse'
        exits 1 plyfs apply "${LAYERS[@]}"
        said 'in use'
        local view
        view=$(tree_of merged)
        umount merged
        contains "$(plyfs diff "${LAYERS[@]}")" 'D  docs/guide'
        if [[ $options != userxattr ]]; then
            contains "$(plyfs diff "${LAYERS[@]}")" 'R  src/deep/ -> moved/'
            exits 1 plyfs diff "${LAYERS[@]}" -o userxattr
            said 'trusted.overlay'
            exits 1 as_user plyfs diff "${LAYERS[@]}"
            said 'as root'
        fi
        plyfs apply "${LAYERS[@]}"
        same "$(tree_of project)" "$view"
        same "$(ls -A up)" ''
        rm -r project up work up.work
    done
}

test_a_live_apply_keeps_open_files_and_the_cache() { # as root userns user
    make_project
    ln project/tool cached
    local view cached
    view=$(expected_tree edit)
    cached=$(stat -c '%a %Y %s' cached)
    plyfs mount "${LAYERS[@]}" merged
    edit merged
    exec 3>>merged/added
    same "$(plyfs apply merged)" "$EDITS"
    same "$(tree_of project)" "$view"
    same "$(tree_of merged)" "$view"
    same "$(ls -A up)" ''
    same "$(stat -c '%a %Y %s' cached)" "$cached"
    echo later >&3
    same "$(<merged/added)" $'fresh\nlater'
    same "$(plyfs diff merged)" 'M  added'
}

test_a_server_gives_back_the_memory_of_an_apply() { # as userns
    local before
    memory() { awk '/^RssAnon/ { print $2 }' "/proc/$(plyfs status merged --json | jq .pid)/status"; }
    mkdir small && mount -t tmpfs tmpfs small && mkdir small/{project,up}
    (cd small/up && seq -f '%0200.0f' 5000 | xargs touch)
    MALLOC_ARENA_MAX=1 plyfs mount --lower small/project --upper small/up merged
    before=$(memory)
    same "$(plyfs apply merged | wc -l)" 5000
    # The apply needs 11 MB, of which its list of changes stays until that is sent.
    (($(memory) - before < 7500)) || fail "the server grew from $before to $(memory) KiB"
}

test_refresh_shows_new_inputs() { # as root user
    plyfs mount --lower base --upper up merged
    tree_of merged >/dev/null
    [[ ! -e merged/input ]]
    echo input >base/input
    echo longer than before >base/both
    rm -r base/dir
    plyfs refresh merged
    same "$(tree_of merged)" "$(tree_of base)"
}

test_folders_without_permissions() { # as user
    plyfs mount --lower top --upper up merged
    mkdir merged/shut
    echo hidden >merged/shut/file
    chmod 0 merged/shut
    exits 1 plyfs diff merged
    said shut 'unmount'
    plyfs unmount merged
    same "$(plyfs diff --lower top --upper up)" $'A  shut/\nA  shut/file'
    plyfs apply --lower top --upper up
    same "$(stat -c %a top/shut)" 0
    chmod 700 top/shut
    same "$(<top/shut/file)" hidden
}

test_only_the_owner_and_root_may_ask() { # as root
    plyfs mount --lower top --upper up merged
    touch merged/new
    local command
    for command in diff apply refresh check; do
        exits 1 as_user plyfs "$command" merged
        said 'only the user who mounted it'
    done
    same "$(plyfs diff merged)" 'A  new'
}

test_bad_input() { # as user
    exits 1 plyfs diff
    said '--upper'
    exits 1 plyfs apply --lower top --upper misspelt
    said misspelt 'does not exist'
    [[ ! -e misspelt ]]
    exits 2 plyfs diff --lower top merged
    exits 1 plyfs refresh merged
    said 'nothing is mounted'
    plyfs mount --lower top --lower base merged
    exits 1 plyfs apply merged
    said 'no upper'
}

test_the_executor_example() { # as user
    same "$(bash /tmp/examples/executor.sh | tail -1)" 'HELLO WORLD'
}
