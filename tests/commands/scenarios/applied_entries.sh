# shellcheck shell=bash disable=SC2016 # inner shells expand them
# What apply leaves in the real folder: all or nothing, and nothing of the overlay's.

# Everything about the entries of a folder, and about itself, but their times.
state_of() (
    tree_of "$1"
    cd "$1" || exit
    find . -printf '%p %U:%G %n\n' | sort
    find . -print0 | sort -z | xargs -0 getfattr -h -d -e hex -m -
)

in_team() {
    setpriv --reuid "$PLAIN_UID" --regid "$PLAIN_UID" --groups 4300 "$@"
}

test_new_entries_inherit_from_the_real_folder() { # as root
    local backend who script='mkdir -p new/inner; echo 1 >new/inner/file; echo 2 >file; ln file link'
    chown "$PLAIN_UID" /tmp/{home,case}
    for who in env in_team; do
        for backend in fuse kernel; do
            install -d -o "$PLAIN_UID" -g 4300 -m 2770 real expected
            setfacl -m d:g::rwx,d:o::-,u:"$PLAIN_UID":rwx real expected
            (cd expected && $who sh -ec "$script")
            $who mkdir up
            exits 0 $who plyfs run --backend $backend --lower real --upper up -- sh -ec "$script"
            [[ $($who plyfs apply --lower real --upper up) != *'m  '* ]]
            same "$(state_of real)" "$(state_of expected)"
            rm -r real expected up up.work
        done
    done
}

test_a_folder_gets_only_the_attributes_that_the_view_changed() { # as root user
    local backend
    for backend in fuse kernel; do
        mkdir -p $backend/{passed,marked} "up-$backend"
        chmod 750 $backend
        exits 0 plyfs run --backend $backend --lower $backend --upper "up-$backend" -- \
            sh -ec 'touch passed/new; setfattr -n user.view -v 1 marked'
        same "$(plyfs diff --lower $backend --upper "up-$backend")" $'m  marked/\nA  passed/new'
        chmod 700 $backend
        plyfs apply --lower $backend --upper "up-$backend"
        same "$(stat -c %a $backend) $(getfattr --only-values -n user.view $backend/marked)" '700 1'
        exits 0 plyfs run --backend $backend --lower $backend --upper "up-$backend" -- chmod 755 .
        exits 0 plyfs run --backend $backend --lower $backend --upper "up-$backend" -- true
        same "$(plyfs apply --lower $backend --upper "up-$backend")" 'm  ./'
        same "$(stat -c %a $backend)" 755
    done
    mkdir -m 777 up work
    plyfs mount -o lowerdir=base,upperdir=up,workdir=work merged
    touch merged/dir/new
    chmod 700 base/dir
    same "$(plyfs apply merged)" 'A  dir/new'
    same "$(stat -c %a base base/dir | xargs)" '755 700'
}

test_no_marker_is_left() { # as root user
    local backend place script='echo >>both; mv dir moved; rm -r again; mkdir -p again/inner; mv both again'
    for place in . /dev/shm; do
        for backend in fuse kernel; do
            mkdir -p base/again/old
            cp -a base real && cp -a base expected
            (cd expected && sh -ec "$script")
            local upper
            upper=$(mktemp -d -p $place)/up
            exits 0 plyfs run --backend $backend --lower real --upper "$upper" -- sh -ec "$script"
            plyfs apply --lower real --upper "$upper"
            same "$(state_of real)" "$(state_of expected)"
            chmod -R u+rwx "${upper%/up}"
            rm -r real expected "${upper%/up}"
        done
    done
}

test_a_full_disk_leaves_nothing() { # as root
    local who backend limit before
    chown "$PLAIN_UID" /tmp/{home,case}
    for who in env as_user; do
        for backend in fuse kernel; do
            for limit in size=1m nr_inodes=12; do
                mount -t tmpfs -o "$limit,mode=755,uid=$PLAIN_UID,gid=$PLAIN_UID" --mkdir small small
                $who sh -ec 'cd small; mkdir gone shut; echo old | tee a z shut/file; chmod 555 shut'
                exits 0 $who plyfs run --backend $backend --lower small --upper up -- sh -ec \
                    'echo new | tee a z b shut/file; rmdir gone; mkdir m; touch m/1 m/2 m/3
                    head -c 2M /dev/urandom >m/large'
                before=$(state_of small && $who plyfs diff --lower small --upper up)
                exits 1 $who plyfs apply --lower small --upper up
                said 'applied nothing' '"/tmp/case/small' 'is full'
                same "$(state_of small && $who plyfs diff --lower small --upper up)" "$before"
                mount -o remount,size=8m,nr_inodes=100 small
                $who plyfs apply --lower small --upper up
                same "$(cat small/{a,b,z,shut/file} | xargs) $(stat -c %a small/shut)" 'new new new new 555'
                umount small
                rm -r up up.work
            done
        done
    done
}

test_what_cannot_be_replaced_is_found_first() { # as root
    mkdir -p up/dir
    echo new | tee up/a up/both >up/dir/file
    mount --bind top/both base/dir/file
    exits 1 plyfs apply --force --lower base --upper up
    said 'applied nothing' base/dir/file mountpoint
    umount base/dir/file
    chown -R "$PLAIN_UID" /tmp/{home,case}
    chown root base/dir
    chown root up/dir
    exits 1 as_user plyfs apply --force --lower base --upper up
    said 'applied nothing' base/dir
    same "$(ls -A base && cat base/both)" $'both\ndir\nbase'
}

test_stand_ins_become_what_they_stand_for() { # as userns user
    local options=(-o xattr_permissions=2 --lower top --upper up) name
    mkdir up
    printf both >up/link
    touch up/{pipe,plain,owned}
    for name in link=7:7:0777:symlink pipe=7:7:0640:pipe plain=0:0:0444:file owned=7:7:0640:file .=0:0:0755:dir; do
        setfattr -n user.containers.override_stat -v "${name#*=}" "up/${name%=*}"
    done
    contains "$(plyfs diff --patch "${options[@]}")" 'new file mode 120000'
    plyfs apply "${options[@]}"
    same "$(stat -c '%F %a' top/{link,pipe,plain} | xargs) $(readlink top/link)" \
        'symbolic link 777 fifo 640 regular empty file 444 both'
    same "$(getfattr -Rh -m - top | xargs)" '# file: top/owned user.containers.override_stat'

    touch up/device
    setfattr -n user.containers.override_stat -v 0:0:0666:char-1-3 up/device
    exits 1 plyfs apply "${options[@]}"
    said 'applied nothing' 'only root'
}

test_a_stored_owner_stays_behind() { # as root
    chown "$PLAIN_UID" /tmp/{home,case} base merged
    chown 4343:4300 base/both
    chmod 664 base/both
    in_team plyfs mount --lower base --upper up merged
    in_team sh -c 'echo more >>merged/both'
    in_team plyfs unmount merged
    contains "$(getfattr -m - up/both)" plyfs.owner
    in_team plyfs apply --lower base --upper up
    same "$(stat -c '%g %a' base/both) $(getfattr -R -m - base)" '4300 664 '
}

test_a_terminal_gets_one_line_for_a_tree() { # as user
    plyfs mount --lower base --upper up merged
    mkdir -p merged/new/{1..3}/inner
    touch merged/new.txt
    rm -r merged/dir
    same "$(script -qec 'plyfs diff merged' /dev/null | tr -d '\r')" \
        $'D  dir/ (1 entry)\nA  new/ (6 entries)\nA  new.txt'
    same "$(plyfs diff merged | wc -l)" 9
}

# outside PATH: an upper entry over that real one, as `run` would have left it.
outside() {
    mkdir -p up up.work/outside/{upper,work}
    env -C / cp -a --parents "${PWD#/}/$1" "$PWD/up.work/outside/upper"
    echo view >>"up.work/outside/upper$PWD/$1"
}

test_both_layers_are_one_apply() { # as root
    mount -t tmpfs -o size=64k --mkdir small small
    echo real >small/file
    outside small/file
    echo view >up/new
    same "$(plyfs diff --lower base --upper up)" $'A  new\nM  /tmp/case/small/file'
    same "$(plyfs diff --json --lower base --upper up | jq -c '[.changes[].path], [.outside[].path]')" \
        $'["new"]\n["/tmp/case/small/file"]'
    exits 0 plyfs diff --patch --lower base --upper up
    said '1 change outside'

    exits 1 dd if=/dev/zero of=small/filler
    exits 1 plyfs apply --lower base --upper up
    said '"/tmp/case/small" is full'
    rm small/filler
    echo later >>small/file
    exits 1 plyfs apply --lower base --upper up
    said $'\n  /tmp/case/small/file'
    [[ ! -e base/new ]]
    plyfs apply --force --lower base --upper up
    same "$(cat base/new small/file | xargs) $(plyfs diff --lower base --upper up)" 'view real view '
}

test_one_file_at_two_paths_is_not_overwritten_twice() { # as root
    mount --bind --mkdir base alias
    outside alias/both
    echo other >up/both
    exits 1 plyfs apply --lower base --upper up
    said /tmp/case/{base,alias}/both 'one entry'
    same "$(<base/both)" base
}
