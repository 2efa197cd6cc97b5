# shellcheck shell=bash disable=SC2016 # other programs expand them
# What docs/reference/security.md claims about layers, images and other local users.
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

# Neither root nor the plain user.
as_stranger() {
    setpriv --reuid 4343 --regid 4343 --clear-groups "$@"
}

shut_out() {
    exits 1 as_stranger "$@" && said "Permission denied"
}

give_to_user() {
    chown -R "$PLAIN_UID:$PLAIN_UID" /tmp/{home,case}
}

# Any change to a file shows in its change time.
state_outside() {
    find outside -printf '%p %C@\n' | sort
}

make_outside() {
    mkdir -p outside/sub
    echo classified | tee outside/file >outside/sub/file
    before=$(state_outside)
}

test_symlinks_in_layers_lead_nowhere_outside() { # as root user
    make_outside
    mkdir -p upper/{over-link,sub} upper.work/work top/{merges,under-link} base/sub
    ln -s "$PWD/outside" base/merges
    ln -s "$PWD/outside" top/over-link
    ln -s ../outside upper/under-link
    ln -s ../outside top/sub
    ln -s ../../outside upper.work/work/'#1'
    for name in moved touched linked replaced removed; do ln -s "$PWD/outside/file" "top/$name"; done

    plyfs mount --backend fuse --lower top --lower base --upper upper merged
    same "$(find merged/{merges,over-link,sub} -mindepth 1)" ""
    echo new | tee merged/{merges,over-link,sub}/file >merged/new
    mv merged/moved merged/sub
    touch --no-dereference merged/touched
    chown --no-dereference "$(id -u)" merged/touched
    ln --physical merged/linked merged/second
    mv merged/new merged/replaced
    rm merged/removed
    [[ $(plyfs diff --patch merged) != *classified* ]]
    plyfs commit merged changes
    plyfs unmount merged

    # The upper was made before the symlinks that it covers.
    plyfs apply --force --lower top --lower base --upper upper
    same "$(cat top/{merges,over-link,sub}/file top/replaced | xargs)" "new new new new"
    plyfs image import dir:top folder
    exits 1 grep -r classified store top upper
    same "$(state_outside)" "$before"
}

test_a_symlink_is_no_work_folder() { # as user
    make_outside
    mkdir upper.work
    ln -s ../outside upper.work/work
    exits 1 plyfs mount --backend fuse --lower base --upper upper merged
    said upper.work
    same "$(state_outside)" "$before"
}

test_symlinks_in_images_lead_nowhere_outside() { # as root userns
    make_outside
    mkdir links
    for name in link etc; do ln -s "$PWD/outside" "links/$name"; done
    for name in dev proc; do ln -s "$PWD/outside/$name" "links/$name"; done
    ln -s ../../../../../../../outside links/up
    tar -C links -cf links.tar .
    layer files link/file=new link/sub/.wh.file= up/added=new
    tar -C files.d -cf through.tar link/file link/sub/.wh.file up/added
    { echo /bin/cat && ldd /bin/cat | grep -o '\s/[^ ]*'; } | xargs tar -chf cat.tar 2>/dev/null
    image oci links cat.tar links.tar through.tar
    plyfs image import oci links
    for backend in fuse kernel; do
        same "$(plyfs run --backend "$backend" --image links -- cat /link/file /outside/added)" $'new\nnew'
        exits 1 plyfs run --backend "$backend" --image links -- cat /link/sub/file
    done
    same "$(state_outside)" "$before"
}

test_a_pipe_in_a_layout_is_refused() { # as user
    layer a file=a
    image oci one a.tar
    local blob
    blob=oci/blobs/$(digest_of a.tar | tr : /)
    rm "$blob" && mkfifo "$blob"
    exits 1 timeout 10 plyfs image import oci one
    said "$blob" "no regular file"
}

test_only_its_owner_enters_a_plain_users_mount() { # as root
    give_to_user
    for options in rw xattr_permissions; do
        as_user plyfs mount --backend fuse --lower base -o "$options" merged
        same "$(as_user cat merged/both)" base
        shut_out cat merged/both
        as_user plyfs unmount merged
    done
}

# The server has read the file, and may do all that the stranger is refused.
modes_hold() {
    same "$(as_user cat merged/dir/file)" deep
    same "$(as_stranger cat merged/both)" base
    shut_out cat merged/dir/file
    shut_out truncate -s 0 merged/both
    shut_out touch merged/new
    shut_out rm -f merged/both
    exits 1 as_stranger chmod 666 merged/both
    exits 1 as_stranger setfattr -n user.note merged/both
    same "$(ls -A "$1")" ""
    plyfs unmount merged
}

test_modes_hold_where_others_may_enter() { # as root
    chmod 600 base/dir/file
    give_to_user
    plyfs mount --backend fuse --lower base --upper roots merged
    modes_hold roots

    mount --bind /dev/null /etc/fuse.conf
    exits 1 as_user plyfs mount --backend fuse --lower base -o allow_other merged
    said user_allow_other
    echo user_allow_other >/run/fuse.conf
    mount --bind /run/fuse.conf /etc/fuse.conf
    for options in rw xattr_permissions; do
        as_user plyfs mount --backend fuse --lower base --upper "$options" -o "allow_other,$options" merged
        modes_hold "$options"
    done
}

test_setuid_and_devices_work_only_in_roots_mounts() { # as root
    install -m 4755 /usr/bin/id base/id
    mknod -m 666 base/null c 1 3
    chown "$PLAIN_UID" merged
    powers() {
        as_user merged/id -u
        as_user cat merged/null 2>/dev/null && echo device
        plyfs unmount merged
    }
    for backend in fuse kernel; do
        plyfs mount --backend "$backend" --lower base merged
        same "$(powers)" $'0\ndevice'
        plyfs mount --backend "$backend" --lower base -o nosuid,nodev merged
        same "$(powers)" "$PLAIN_UID"
    done
    as_user plyfs mount --backend fuse --lower base -o suid,dev merged
    same "$(powers)" "$PLAIN_UID"
}

test_store_log_and_work_are_private() { # as root
    mkdir prepared top/dir
    give_to_user
    as_user plyfs image import base app
    as_user plyfs image import --store prepared base app
    # Refusing to follow it is logged.
    setfattr -n user.overlay.redirect -v /elsewhere top/dir
    for log in "" named.log; do
        is_mounted merged && plyfs unmount merged
        PLYFS_LOG_FILE=$log as_user plyfs mount --backend fuse --lower top --lower base --upper upper merged
        exits 1 as_user cat merged/dir/file
    done
    as_user rm merged/both
    local file
    for file in {store,prepared}/{layers,indexes,images}/* upper.work/work/* named.log \
        ~/.local/state/plyfs/server.log; do
        [[ -e $file ]] || fail "there is no $file"
        shut_out cat "$file"
    done
    shut_out touch upper.work/work/planted
}

# All that a stranger can read in the folder `temporary`, which must hold something.
exposed() {
    [[ $(find temporary -type f) ]] || echo "nothing was there"
    as_stranger find temporary -type f -readable 2>/dev/null || true
}

test_temporary_files_are_private() { # as root
    mkdir -m 1777 temporary
    export TMPDIR=$PWD/temporary
    head -c 200000 /dev/urandom >base/large
    plyfs image import base app

    mkfifo ready go
    plyfs run --lower base --allow ready --allow go -- sh -c 'echo new >both; echo >../ready; read -r _ <../go' &
    read -r _ <ready
    same "$(exposed)" ""
    echo >go && wait $!

    # The export stands still while the pipe is full.
    plyfs image export app docker-archive:go &
    { head -c 1 >/dev/null && same "$(exposed)" "" && cat >/dev/null; } <go
    wait $!

    # What lives for a moment stays if plyfs is killed before it removes it.
    killed_at() {
        exits 137 strace -f -o /dev/null -e "inject=$1:signal=KILL" plyfs "${@:2}"
        same "$(exposed)" ""
        mount -t tmpfs -o mode=1777 empty temporary
    }
    killed_at /^unlink check --image app
    killed_at umount2 mount --backend kernel --image app merged
}

test_a_strangers_socket_is_not_taken_for_the_server() { # as root
    plyfs mount --backend fuse --lower base merged
    local name
    name=plyfs/$(findmnt --noheadings --raw --output MAJ:MIN merged)/999
    as_stranger perl -MIO::Socket::UNIX -e '
        $SIG{PIPE} = "IGNORE";
        $| = 1;
        $socket = IO::Socket::UNIX->new(Local => "\0$ARGV[0]", Listen => 9) or die;
        print "listening\n";
        while ($client = $socket->accept) { print "heard(", scalar <$client>, ")\n" }' "$name" >heard &
    eventually grep -q listening heard
    same "$(status_of merged .lowers[0])" "$PWD/base"
    eventually grep -q heard heard
    same "$(sort -u heard | xargs)" "heard() listening"
}
