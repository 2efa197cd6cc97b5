# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# run holds the whole machine.

# All that a command could change about a tree.
state_of() {
    tree_of "$1"
    find "$1" -printf '%p %U:%G %T@\n' | sort
    getfattr --recursive --physical --dump --absolute-names "$1"
}

make_home() {
    mkdir -p ~/own/other
    echo a >~/own/.bashrc
    echo b >~/own/other/file
    echo c >~/own/mode
    echo d >/var/tmp/kept
}

CHANGES='cd ~/own; echo more >>.bashrc; rm -r other; chmod 600 mode; touch -d 2001-01-01 mode
    setfattr -n user.note -v x mode; rm /var/tmp/kept; echo e >/dev/shm/new; echo f >/tmp/new
    echo g >/tmp/case/base/both'

test_changes_outside_the_folder_are_held_and_listed() { # as root userns user
    local backend before
    make_home
    before=$(state_of ~/own && state_of /var/tmp && state_of /dev/shm)
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --lower base -- sh -ec "$CHANGES"'
            cat .bashrc /tmp/new /dev/shm/new; stat -c %a mode' >out
        same "$(xargs <out)" 'a more f e 600'
        same "$(</tmp/home/stderr)" 'M  both
A  /dev/shm/new
M  /tmp/home/own/.bashrc
m  /tmp/home/own/mode
D  /tmp/home/own/other/
A  /tmp/new
D  /var/tmp/kept
plyfs: 7 changes discarded'
        same "$(state_of ~/own && state_of /var/tmp && state_of /dev/shm)" "$before"
        [[ ! -e /tmp/new ]]
    done
}

test_json_names_them_apart() { # as user
    exits 0 plyfs run --json --lower base -- touch new ../beside
    same "$(jq -c '[.changes[].path, .outside[].path]' /tmp/home/stderr)" '["new","/tmp/case/beside"]'
}

test_a_terminal_gets_one_line_for_a_tree() { # as user
    same "$(script -qec 'plyfs run --lower base -- sh -c "mkdir -p modules/a modules/b; touch ~/.bashrc"' /dev/null |
        tr -d '\r')" 'A  modules/ (2 entries)
A  /tmp/home/.bashrc
plyfs: 4 changes discarded'
}

test_an_upper_keeps_them_for_later_runs_and_for_apply() { # as root user
    local first second
    for first in fuse kernel; do
        [[ $first == fuse ]] && second=kernel || second=fuse
        make_home
        plyfs run --backend "$first" --lower base --upper "$first" -- sh -ec "$CHANGES" 2>listed
        same "$(plyfs run --backend "$second" --lower base --upper "$first" -- sh -ec '
            cat both ~/own/.bashrc /tmp/new; ls ~/own; ls /var/tmp' | xargs)" 'g a more f mode'
        same "$(plyfs diff --lower base --upper "$first")" "$(grep -v ^plyfs: listed)"
        same "$(ls -A "$first")" both
        plyfs apply --lower base --upper "$first"
        same "$(cat base/both ~/own/.bashrc /tmp/new /dev/shm/new | xargs) $(stat -c %a ~/own/mode)" 'g a more f e 600'
        [[ ! -e ~/own/other && ! -e /var/tmp/kept ]]
        rm -r ~/own /tmp/new /dev/shm/new
        echo base >base/both
    done
}

test_apply_gives_what_the_commands_give_without_plyfs() { # as root user
    local backend expected
    make_home
    sh -ec "$CHANGES"
    expected=$(tree_of ~/own && tree_of /var/tmp && getfattr -d ~/own/mode && stat -c %Y ~/own/mode)
    for backend in --backend=fuse --backend=kernel --memory=1M; do
        rm -r ~/own /tmp/new /dev/shm/new
        make_home
        plyfs run "$backend" --apply --lower base -- sh -ec "$CHANGES"
        same "$(tree_of ~/own && tree_of /var/tmp && getfattr -d ~/own/mode && stat -c %Y ~/own/mode)" "$expected"
    done
}

test_roots_changes_to_the_system_are_held() { # as root
    local backend
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --lower base -- sh -ec '
            touch /plyfs-test /etc/plyfs-test /usr/bin/plyfs-test /run/plyfs-test; chmod 700 /usr/share'
        said 'A  /plyfs-test' 'A  /etc/plyfs-test' 'A  /usr/bin/plyfs-test' 'A  /run/plyfs-test' \
            'm  /usr/share/' '5 changes'
        same "$(find / /etc /usr/bin /run -maxdepth 1 -name plyfs-test) $(stat -c %a /usr/share)" ' 755'
    done
}

test_a_plain_user_gains_no_rights() { # as user
    local backend path
    for backend in fuse kernel; do
        for path in /new /etc/new /usr/new /var/new /etc/passwd; do
            exits 1 plyfs run --backend "$backend" --lower base -- touch "$path"
            said 'no changes'
        done
    done
}

test_other_filesystems_and_binds_are_held() { # as root
    local backend become
    mkdir disk bound base/data
    mount -t tmpfs tmpfs disk
    mount --bind top bound
    echo a >disk/file
    chown -R "$PLAIN_UID:$PLAIN_UID" . disk ~
    for become in env as_user; do
        for backend in fuse kernel; do
            same "$("$become" plyfs run --backend "$backend" --lower base -- sh -ec '
                echo b >>../disk/file; echo c >>../bound/both; cat ../disk/file ../bound/both' | xargs)" 'a b top c'
        done
    done
    mount --bind disk base/data
    for become in env as_user; do
        exits 0 "$become" plyfs run --lower base --upper "upper-$become" -- sh -c 'echo b >>data/file'
        said 'M  data/file'
        exits 125 "$become" plyfs run --backend kernel --lower base -- true
        said "$PWD/base/data" 'use the fuse backend'
    done
    same "$(cat disk/file top/both | xargs)" 'a top'
    as_user plyfs apply --lower base --upper upper-as_user
    same "$(xargs <disk/file)" 'a b'
}

test_a_home_in_a_folder_that_cannot_be_listed() { # as root
    local backend
    mkdir -p homes/{own,other}
    mount -t tmpfs tmpfs homes/other
    chmod 711 homes
    chown "$PLAIN_UID:$PLAIN_UID" base homes/own
    for backend in fuse kernel; do
        HOME=$PWD/homes/own exits 0 as_user plyfs run --backend "$backend" --lower base -- sh -c 'touch ~/new'
        said "A  $PWD/homes/own/new"
    done
}

test_devices_work_and_cannot_be_changed() { # as root
    local backend change
    # A node of this test's own stands in for the machine's.
    mknod -m 666 /run/zero c 1 5
    mount --bind /run/zero /dev/zero
    for backend in fuse kernel; do
        for change in 'chmod 600 /dev/zero' 'chown 5 /dev/zero' 'rm /dev/zero' 'touch /dev/new' \
            'head -c 1 /run/zero' 'mknod node c 1 5 && head -c 1 node' 'mount -o remount,bind,rw /dev/zero'; do
            exits 0 plyfs run --backend "$backend" --lower base -- sh -c "! { $change; }"
        done
        same "$(plyfs run --backend "$backend" --lower base -- sh -c 'find /dev -type b; head -c 3 /dev/zero | wc -c')" 3
        same "$(plyfs run --backend "$backend" --lower base -- findmnt -no OPTIONS -T /proc/sys/kernel | cut -c-3)" ro,
    done
    same "$(stat -c '%a %u' /dev/zero)" '666 0'
}

test_git_works_from_a_subfolder_of_a_worktree() { # as root user
    local backend before
    export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@a GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@a
    (cd base && git init --quiet && git add . && git commit --quiet -m one && git worktree add --quiet ../linked)
    before=$(state_of base && state_of linked)
    for backend in fuse kernel; do
        same "$(cd linked/dir && plyfs run --backend "$backend" -- sh -ec '
            echo b >file; git commit --quiet -am two; git rev-list --count HEAD')" 2
        same "$(state_of base && state_of linked)" "$before"
    done
}

test_files_move_and_link_into_the_folder() { # as root user
    exits 0 plyfs run --lower base -- perl -e 'link "../top/both", "link" and rename "../top", "moved" or die $!'
    said 'A  link' 'A  moved/' 'D  /tmp/case/top/'
}

test_the_home_and_the_root_can_be_the_folder() { # as root user
    local backend
    mkdir /var/tmp/uppers
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --lower ~ -- touch new /tmp/new
        said 'A  new' 'A  /tmp/new'
        exits 0 plyfs run --backend "$backend" --lower / --upper "/var/tmp/uppers/$backend" -- rm base/both
        same "$(plyfs diff --lower / --upper "/var/tmp/uppers/$backend")" 'D  tmp/case/base/both'
        [[ -e base/both && ! -e ~/new ]]
    done
}

test_shared_memory_is_not_small() { # as root user
    local backend
    for backend in fuse kernel; do
        plyfs run --backend "$backend" --lower base -- fallocate --length 80M /dev/shm/large
    done
}

test_ssh_takes_its_configuration() { # as root
    local backend
    mkdir -p included/ssh_config.d
    echo 'Include ssh_config.d/*.conf' >included/ssh_config
    echo "Include $PWD/included/deeper" >included/ssh_config.d/first.conf
    echo 'Port 2201' >included/deeper
    mount --bind included /etc/ssh
    chown "$PLAIN_UID:$PLAIN_UID" base
    for backend in fuse kernel; do
        contains "$(as_user plyfs run --backend "$backend" --lower base -- ssh -G localhost)" 'port 2201'
    done
}

test_an_allowed_path_is_real_and_no_other() { # as root userns user
    local backend
    mkdir ~/cache
    touch log
    ln -s ~/cache link
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --lower base --allow link --allow=log --allow base/dir -- sh -ec "
            echo $backend | tee ~/cache/file ../log dir/file both ~/stray"
        same "$(cat ~/cache/file log base/dir/file base/both | xargs)" "$backend $backend $backend base"
        same "$(</tmp/home/stderr)" $'M  both\nA  /tmp/home/stray\nplyfs: 2 changes discarded'
        # The folder stays held under an allowed path, and so do the run's own files.
        exits 0 plyfs run --backend "$backend" --lower base --allow /tmp -- sh -ec "
            rm both; touch ../$backend; find /tmp/plyfs-run-* -mindepth 1" >out
        same "$(<out)$(<base/both)" base
        [[ -e $backend ]]
    done
    # shellcheck disable=SC2088 # As after an equals sign.
    plyfs run --lower base --allow '~/cache' -- touch ~/cache/tilde
    [[ -e ~/cache/tilde ]]
    exits 125 plyfs run --lower base --allow absent -- true
    said absent 'create it'
}
