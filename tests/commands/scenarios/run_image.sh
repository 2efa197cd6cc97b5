# shellcheck shell=bash disable=SC2016 # the image's shell expands them
# Images under `mount`, and as the root of `run`.

# shellcheck source=/dev/null
. /tmp/tests/harness/tiny.sh

stored_stat() {
    getfattr --only-values --name user.containers.override_stat "$1"
}

test_an_image_lies_under_the_folders() { # as root userns user
    import_tiny
    plyfs mount --lower top --image tiny --upper upper merged
    same "$(cat merged/both merged/home/guest/file)" $'top\nmine'
    same "$(status_of merged '[.image, .lowers]')" "[\"tiny\",[\"$PWD/top\"]]"
    echo more >>merged/home/guest/file
    plyfs unmount merged
    if [[ $IDENTITY == root ]]; then
        same "$(stat -c %u:%g upper/home/guest/file)" 1000:1001
    else
        same "$(stored_stat upper/home/guest/file)" 1000:1001:0644:file
    fi
}

test_an_image_is_named_in_options() { # as root user
    PLYFS_STORE=$PWD/store import_tiny
    exits 1 plyfs mount --image tiny --upper upper merged
    said tiny
    [[ ! -e upper ]]
    plyfs tiny merged -o "image=tiny,store=$PWD/store"
    same "$(<merged/both)" image
    plyfs unmount merged
    plyfs mount --store store --image tiny --upper upper merged
    same "$(stat -c '%a %u' merged)" '751 0'
    same "$(stat -c %u:%g merged/home/guest/file)" 1000:1001
}

test_the_image_is_the_root() { # as root userns user
    import_tiny
    for backend in fuse kernel; do
        exits 7 plyfs run --backend "$backend" --image tiny -- sh -ec '
            echo "$(id -u) $PWD $(cat /both) $(stat -c %a / /etc)" >&3
            cat /etc/hosts /proc/sys/kernel/ostype >&3
            test -c /dev/null -a -c /dev/ptmx -a -d /sys/kernel -a ! -e /tmp/case
            echo scribble | cat >/dev/shm/file >/etc/hosts
            exit 7' 3>seen
        said 'no changes'
        same "$(<seen)" $'0 / image 751\n751\n'"$(cat /etc/hosts)"$'\nLinux'
    done
    same "$(find /tmp -maxdepth 1 -name 'plyfs-*')" ''
}

test_a_root_of_another_owner_is_no_change() { # as root user
    import_tiny
    tar --create --file owned.tar --directory tiny --owner 7 --group 7 .
    plyfs image import tar:owned.tar owned
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --image owned -- id
        said 'no changes'
    done
}

test_an_allowed_path_is_bound_into_the_image() { # as root user
    import_tiny
    ln -s top link
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --image tiny --allow "$PWD/link" --allow base/both -- sh -ec "
            echo $backend >$PWD/link/both; echo $backend >$PWD/base/both; test ! -e $PWD/base/dir"
        said 'no changes'
        same "$(cat top/both base/both | xargs)" "$backend $backend"
    done
}

test_the_upper_holds_only_the_changes() { # as root user
    import_tiny
    exits 0 plyfs run --image tiny --upper upper -- sh -c 'echo new >/etc/new; echo more >>/home/guest/file'
    said 'A  etc/new' '2 changes kept'
    same "$(cd upper && find . -mindepth 1 | sort | xargs)" './etc ./etc/new ./home ./home/guest ./home/guest/file'
    plyfs mount --image tiny --upper upper merged
    same "$(stat -c '%u:%g %a' merged/etc{,/new} merged/home/guest/file | xargs)" '0:0 751 0:0 644 1000:1001 644'
}

test_the_environment_is_the_images() { # as user
    import_tiny
    umoci init --layout oci
    umoci new --image oci:app
    umoci raw add-layer --image oci:app tiny.tar
    umoci config --image oci:app --config.env GREETING=hello --config.workingdir /srv/app \
        --config.entrypoint sh --config.entrypoint -c --config.cmd 'echo "$GREETING $PWD $TERM ${OURS-unset}"'
    plyfs image import oci:oci:app app
    same "$(OURS=1 TERM=vt52 plyfs run --image app)" 'hello /srv/app vt52 unset'
    exits 125 plyfs run --image tiny
    said 'names no command'
    exits 127 plyfs run --image tiny -- jq
}

test_the_terminal_and_nested_namespaces_work() { # as user
    import_tiny
    contains "$(script -qec 'plyfs run --image tiny -- tty' /dev/null)" /dev/console
    same "$(plyfs run --image tiny -- unshare --map-user 5 id -u)" 5
}

test_without_subordinate_ids_all_is_roots() { # as user
    import_tiny
    same "$(plyfs run --image tiny -- stat -c %u:%g /home/guest/file)" 0:0
    exits 1 plyfs run --image tiny -- chown 5 /both
    said 'Invalid argument'
}

test_with_subordinate_ids_owners_are_real() { # as root
    import_tiny
    grant_ids
    same "$(as_user plyfs run --image tiny --upper upper -- sh -ec '
        chown 5:6 /both; ln -s both /link; chown -h 7:8 /link
        stat -c %u:%g /home/guest/file /both /link' | xargs)" '1000:1001 5:6 7:8'
    same "$(find upper ! -user "$PLAIN_UID")" ''
    same "$(stored_stat upper/both) $(stored_stat upper/link)" '5:6:0644:file 7:8:0777:symlink'
}

test_the_kernel_mounts_the_erofs_files() { # as root
    # A tmpfs takes loop devices.
    for store in "$PWD/store" /dev/shm/store; do
        export PLYFS_STORE=$store
        import_tiny
        exits 0 plyfs mount --backend kernel --lower top --image tiny merged
        same "$(</tmp/home/stderr)" ''
        same "$(status_of merged '[.backend, .image, .lowers]')" "[\"kernel\",\"tiny\",[\"$PWD/top\"]]"
        plyfs image remove tiny
        plyfs image prune
        same "$(stat -c %u:%g merged/home/guest/file)" 1000:1001
        cmp merged/bin/cat /bin/cat
        plyfs unmount merged
    done
}

test_the_kernel_backend_unpacks_once() { # as userns
    export PLYFS_STORE=$PWD/store
    import_tiny
    exits 0 plyfs mount --backend kernel --image tiny merged
    said 'unpacking "tiny" once'
    plyfs unmount merged
    exits 0 plyfs mount --backend kernel --image tiny --upper upper merged
    same "$(</tmp/home/stderr)" ''
    plyfs image remove tiny
    plyfs image prune
    same "$(tree_of merged)" "$(tree_of tiny)"
    plyfs unmount merged
    plyfs image prune
    same "$(ls store/unpacked)" ''
}

test_python_runs_in_a_real_image() { # as user
    plyfs image import oci:/tmp/fixtures/oci:python python
    same "$(plyfs run --image python <<<'
import multiprocessing, os, pty, socket, sqlite3, ssl
multiprocessing.Lock(), pty.openpty()
print(os.getuid(), socket.gethostbyname("localhost"), *sorted(os.listdir("/opt/case")))')" \
        '0 127.0.0.1 README ReadMe readme'
}
