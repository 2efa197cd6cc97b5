# shellcheck shell=bash disable=SC2016 # the image's shell and jq expand them
# `commit` and `run --commit`. conformance/snapshots compares whole trees.

# shellcheck source=/dev/null
. /tmp/tests/scenarios/run_image.sh

# Exports an image as the layout `out`, and sets `manifest` and `config` to its files.
export_image() {
    rm -rf out
    plyfs image export "$1" oci:out:tag >/dev/null 2>&1
    manifest=$(blob out/index.json '.manifests[0]')
    config=$(blob "$manifest" .config)
}

blob() {
    echo "out/blobs/$(jq --raw-output "$2.digest | sub(\":\"; \"/\")" "$1")"
}

# top_layer IMAGE: the mode, owner and name of each entry, as tar reads them.
top_layer() {
    export_image "$1"
    tar --list --verbose --numeric-owner --file "$(blob "$manifest" '.layers[-1]')" | awk '{ print $1, $2, $6 }'
}

image_names() {
    plyfs image list --json | jq --raw-output 'map(.name) | join(" ")'
}

test_a_step_commits_its_changes_alone() { # as root userns user
    import_tiny
    local backend
    for backend in fuse kernel; do
        plyfs run --backend $backend --image tiny --commit next -- \
            sh -c 'echo new >/etc/new; ln -s new /etc/link; : >>/both; cat /etc/hosts /dev/null' >/dev/null
        same "$(top_layer next)" $'drwxr-x--x 0/0 etc/\nlrwxrwxrwx 0/0 etc/link\n-rw-r--r-- 0/0 etc/new'
        same "$(plyfs run --image next -- stat -c '%a %u' /)" '751 0'
    done
    export_image next
    same "$(jq '.rootfs.diff_ids | length' "$config") $(jq '.history | length' "$config")" '2 2'
    same "$(jq --raw-output '.history[1].created_by' "$config")" \
        "sh -c 'echo new >/etc/new; ln -s new /etc/link; : >>/both; cat /etc/hosts /dev/null'"
}

test_a_kept_upper_commits_the_same_later() { # as root user
    import_tiny
    plyfs run --image tiny --upper upper --commit now -- sh -c 'echo new >/new; ln -s new /link'
    plyfs commit --image tiny --upper upper later >/dev/null
    same "$(top_layer later)" $'lrwxrwxrwx 0/0 link\n-rw-r--r-- 0/0 new'
    same "$(plyfs image list --json | jq '.[0].layers == .[1].layers')" true
}

test_a_failed_step_commits_nothing() { # as root user
    import_tiny
    exits 3 plyfs run --image tiny --commit next -- sh -c 'echo half >/new; exit 3'
    said 'nothing was committed'
    exits 125 plyfs run --image tiny --commit next -- sh -c ': >/.wh.odd'
    said .wh.odd 'rename it'
    exits 125 plyfs run --image tiny --upper upper --commit 'no good' -- sh -c ': >/ran'
    said 'cannot name an image'
    [[ ! -e upper/ran ]]
    same "$(image_names)" tiny
}

test_source_date_epoch_makes_steps_repeatable() { # as root user
    import_tiny
    local name
    for name in first second; do
        SOURCE_DATE_EPOCH=1709210096 plyfs run --image tiny --commit $name -- sh -c 'echo new >/etc/new'
    done
    same "$(plyfs image list --json | jq '.[0].id == .[1].id')" true
    export_image first
    same "$(jq --raw-output .created "$config")" "$(date --utc --date @1709210096 +%FT%TZ)"
    SOURCE_DATE_EPOCH=yesterday exits 1 plyfs commit --lower top third
    said SOURCE_DATE_EPOCH yesterday
}

test_a_live_mount_commits_again_to_its_own_name() { # as root userns user
    plyfs commit --lower base app >/dev/null
    plyfs mount --image app --upper upper merged
    exec 3>merged/log
    echo one >&3
    plyfs commit merged app >/dev/null
    echo two >&3
    rm merged/both
    same "$(plyfs commit --json merged app | jq .layers)" 2
    same "$(top_layer app | cut -d ' ' -f 3 | xargs)" '.wh.both log'
    export_image app
    same "$(jq '.history | length' "$config")" 2
    same "$(tar --extract --to-stdout --file "$(blob "$manifest" '.layers[-1]')" log)" $'one\ntwo'
}

test_a_store_among_the_changes_is_refused() { # as user
    exits 1 plyfs commit --lower top --store top/store app
    said 'another --store'
    plyfs mount --lower top --upper upper merged
    exits 1 plyfs commit --store merged/store merged app
    said 'another --store'
    [[ ! -e top/store && ! -e merged/store ]]
}

test_unchanged_data_is_not_read() { # as root
    plyfs commit --lower base app >/dev/null
    # Whatever opened the image's data would fail.
    rm -r "$HOME"/.local/share/plyfs/layers/*.erofs
    mkdir -p upper/dir
    echo new >upper/dir/new
    plyfs commit --image app --upper upper next >/dev/null
    same "$(image_names)" 'app next'
}

test_a_chain_outgrows_the_descriptor_limit() { # as user
    local link
    plyfs commit --lower base chain >/dev/null
    ulimit -n 128
    for link in {1..150}; do
        mkdir "link-$link"
        echo "$link" >"link-$link/$link"
        plyfs commit --image chain --lower "link-$link" chain >/dev/null
    done
    plyfs mount --image chain merged
    same "$(cat merged/{1..150})" "$(seq 150)"
}

# import_with WORKING-FOLDER: `tiny` as it is now, as the image `app`.
import_with() {
    tar --create --file app.tar --directory tiny --owner 0 --group 0 .
    umoci init --layout oci
    umoci new --image oci:app
    umoci raw add-layer --image oci:app app.tar
    umoci config --image oci:app --config.workingdir "$1"
    plyfs image import oci:oci:app app >/dev/null
}

test_provided_folders_take_nothing_from_the_host() { # as root user
    import_tiny
    rm -r tiny/etc
    import_with /srv/app
    mkdir shared
    chmod g+s shared
    setfacl --modify "default:user:$PLAIN_UID:rwx" shared
    local place
    for place in /tmp "$PWD/shared"; do
        (umask 077 && TMPDIR=$place plyfs run --image app --commit next -- sh -c 'umask 022; : >/etc/new >data >/top')
        same "$(top_layer next | xargs)" \
            'drwxr-xr-x 0/0 etc/ -rw-r--r-- 0/0 etc/new drwxr-xr-x 0/0 srv/ drwxr-xr-x 0/0 srv/app/ -rw-r--r-- 0/0 srv/app/data -rw-r--r-- 0/0 top'
        export_image next
        same "$(zcat "$(blob "$manifest" '.layers[-1]')" | grep -ac posix_acl)" 0
    done
}

test_the_working_folder_is_made_where_symlinks_lead() { # as root user
    import_tiny
    mkdir -p tiny/var/lib
    chmod 750 tiny/var
    ln -s ../../../var/link tiny/var/lib/up
    ln -s /var/people tiny/var/link
    import_with /home/../var/lib/up/app
    same "$(plyfs run --image app --commit next -- sh -c ': >file; pwd -P')" /var/people/app
    same "$(top_layer next | cut -d ' ' -f 1,3 | xargs)" \
        'drwxr-x--- var/ drwxr-xr-x var/people/ drwxr-xr-x var/people/app/ -rw-r--r-- var/people/app/file'
}

test_a_folder_replaces_a_symlink_only_on_purpose() { # as root userns
    mkdir -p root/usr/bin files/bin
    echo shell >root/usr/bin/sh
    echo tool >files/bin/tool
    ln -s usr/bin root/bin
    plyfs image import dir:root usrmerged
    exits 1 plyfs commit --image usrmerged --lower files app
    said '"/bin"' '"/usr/bin"' 'move its contents'
    exits 125 plyfs run --image usrmerged --lower files --commit app -- absent
    said 'move its contents'
    same "$(image_names)" usrmerged
    local backend change
    for backend in fuse kernel; do
        for change in 'mkdir bin' 'mkdir new; mv new bin' 'mv usr/bin bin'; do
            rm -rf upper upper.work
            plyfs mount --backend $backend --image usrmerged --upper upper merged
            (cd merged && rm bin && eval "$change")
            plyfs unmount merged
            plyfs commit --image usrmerged --upper upper app
            contains "$(top_layer app)" 'drwxr-xr-x 0/0 bin/'
        done
    done
}

test_subordinate_ids_become_the_images() { # as root
    cp --parents /bin/chmod /usr/bin/setfacl /sbin/setcap --target-directory "$(mkdir tiny && echo tiny)"
    ldd /usr/bin/setfacl /sbin/setcap | grep -o '\s/[^ ]*' | sort -u | xargs cp --parents --dereference -t tiny
    import_tiny
    grant_ids
    local backend
    for backend in kernel fuse; do
        as_user plyfs run --backend $backend --image tiny --upper $backend --commit now -- sh -ec '
            : >/data >/tool; chmod 600 /data; setfacl -m u:5:r,g:6:w,u:0:x /data; chown 33:34 /data
            setcap cap_net_raw=ep /tool'
        as_user plyfs commit --image tiny --upper $backend later
        same "$(plyfs image list --json | jq '.[0].layers == .[1].layers')" true
        export_image later
        umoci raw unpack --image out:tag "from-$backend"
        same "$(stat -c %u:%g "from-$backend/data") $(getcap -n "from-$backend/tool")" \
            "33:34 from-$backend/tool cap_net_raw=ep"
        contains "$(getfacl --numeric "from-$backend/data")" user:0:--x user:5:r-- group:6:-w-
    done
    exits 1 plyfs commit --image tiny --upper kernel later && said 200032 "user $PLAIN_UID"
    echo other:200000:65536 >/run/ids
    exits 1 as_user plyfs commit --image tiny --upper kernel later && said 200032 'cannot be mapped'
}

test_the_users_own_id_is_roots_in_attributes_too() { # as user
    import_tiny
    : >top/tool
    unshare --map-root-user setcap cap_net_raw=ep top/tool
    setfacl --modify "user:$PLAIN_UID:r,user:5:w" top/both
    plyfs commit --image tiny --lower top app
    plyfs mount --image app merged
    contains "$(getfacl --numeric merged/both)" $'user:0:r--\nuser:5:-w-'
    same "$(getcap -n merged/tool)" 'merged/tool cap_net_raw=ep'
}

test_a_stand_in_comes_out_as_what_it_stands_for() { # as root
    import_tiny
    grant_ids
    as_user plyfs run --image tiny --upper upper -- sh -ec 'ln -s both /link; ln -s both /own; chown -h 7:8 /link'
    # What a guest's mknod leaves.
    as_user touch upper/null
    setfattr --name user.containers.override_stat --value 0:5:0666:char-1-3 upper/null
    local expected=$'lrwxrwxrwx 7/8 link\ncrw-rw-rw- 0/5 null\nlrwxrwxrwx 0/0 own' who source
    for who in as_user env; do
        contains "$($who plyfs diff --patch --lower base --upper upper)" $'b/link\nnew file mode 120000'
        [[ $($who plyfs diff --patch --lower base --upper upper) != *b/null* ]]
        for source in 'commit --image tiny --upper upper' 'commit --lower upper' 'image import upper'; do
            # shellcheck disable=SC2086 # several words
            $who plyfs $source app
            same "$(top_layer app | grep -v '\./')" "$expected"
        done
    done
}
