# shellcheck shell=bash
# Everyday programs in a mount, and the kernel's reading of what they leave.

test_kernel_shows_the_same_tree_afterwards() { # as user
    local seen
    git config --global user.name tester
    git config --global user.email tester@example.org
    git init --quiet base/project
    (
        cd base/project || exit
        mkdir src docs
        printf '#include <stdio.h>\nint main(void) { puts("built"); }\n' >src/hello.c
        printf 'hello: src/hello.o\n\tcc -o $@ $^\n' >Makefile
        echo manual >docs/manual
        git add . && git commit --quiet -m Start
    )
    tar -czf top/headers.tar.gz -C /usr/include linux

    plyfs mount --backend fuse --lower top --lower base --upper upper merged
    (
        cd merged || exit
        git clone --quiet project clone
        same "$(git -C project status --short)$(git -C clone status --short)" ""
        make --silent -C clone
        same "$(clone/hello)" built
        git -C project mv docs manual
        git -C project commit --quiet -m Rename
        git -C project gc --quiet
        git -C project fsck --no-progress
        tar -xf headers.tar.gz
        diff -r linux /usr/include/linux
        rm -r headers.tar.gz dir
        python3 -m venv venv
        venv/bin/python -m pip --version
    )
    seen=$(tree_of merged)
    plyfs unmount merged

    export -f tree_of
    diff <(echo "$seen") <(unshare --map-root-user --mount bash -ec '
        mount -t overlay overlay -o userxattr,lowerdir=top:base,upperdir=upper,workdir=upper.work merged
        tree_of merged')
}
