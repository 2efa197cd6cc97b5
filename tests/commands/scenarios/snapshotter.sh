#!/bin/bash
# `plyfs snapshotter` under a real containerd, with layers that containerd unpacks.
# shellcheck source=tests/commands/scenarios/image_registry.sh
. /tmp/tests/scenarios/image_registry.sh
# shellcheck source=tests/commands/harness/containerd.sh
. /tmp/tests/harness/containerd.sh

# The layout `oci`. Its tag `base` has a few programs, and `app` two more layers.
runnable_images() {
    local programs=(/bin/{sh,cat,ls,sleep,stat,sha256sum})
    mkdir programs
    { printf '%s\n' "${programs[@]}" && ldd "${programs[@]}" | grep -o '\s/[^ ]*'; } |
        sort -u | xargs cp --parents --dereference --target-directory programs
    tar --create --file programs.tar --directory programs .
    layer a etc/kept=a etc/gone=a opaque/old=a big=
    head -c 4M /dev/urandom >a.d/big && tar --create --file a.tar --directory a.d --sort name .
    layer b etc/.wh.gone= opaque/.wh..wh..opq= opaque/new=b
    image oci base programs.tar
    image oci app programs.tar a.tar b.tar
}

import_app() {
    runnable_images
    skopeo copy -q oci:oci:app docker-archive:app.tar:example.com/app:1
    ctr images import app.tar
}

shows_app() {
    same "$(contained "$1" /bin/sh -c 'cat /etc/kept /opaque/*; ls /etc' | xargs)" 'a b kept'
}

# keep_running IMAGE NAME
keep_running() {
    ctr run --detach --null-io --cgroup '' "$1" "$2" /bin/sleep 100
}

# inside NAME SCRIPT
inside() {
    ctr tasks exec --exec-id "e$RANDOM" "$1" /bin/sh -c "$2" </dev/null
}

has_no_snapshots() {
    [[ ! $(ls store/snapshots) ]]
}

metric() {
    curl --silent --fail http://127.0.0.1:9334/metrics | awk -v name="plyfs_$1" '$1 == name { print $2 }'
}

test_import_pull_run_and_remove() { # as root
    start_snapshotter && start_containerd && import_app
    shows_app example.com/app:1
    same "$(contained example.com/app:1 /bin/stat -f -c %T /)" overlayfs
    contained example.com/app:1 /bin/sh -c 'echo changed >/etc/kept'
    shows_app example.com/app:1
    ctr images remove --sync example.com/app:1
    eventually has_no_snapshots

    serve
    skopeo copy -q --dest-tls-verify=false oci:oci:app "docker://$HOST/app:1"
    ctr images pull --plain-http "$HOST/app:1" >/dev/null
    shows_app "$HOST/app:1"
    same "$(ctr snapshots list | grep -c Committed)" 3
}

test_containers_do_not_notice_a_restart() { # as root
    start_snapshotter && start_containerd && import_app
    keep_running example.com/app:1 steady
    local signal before
    before=$(ctr snapshots list && ctr snapshots info steady && ctr snapshots mounts /mnt steady)
    for signal in TERM KILL; do
        stop_snapshotter "$signal"
        inside steady "echo $signal >>/etc/kept"
        start_snapshotter && eventually is_connected
        same "$(ctr snapshots list && ctr snapshots info steady && ctr snapshots mounts /mnt steady)" "$before"
    done
    same "$(inside steady 'cat /etc/kept' | xargs)" 'a TERM KILL'
    shows_app example.com/app:1
}

test_errors_have_containerds_codes() { # as root user
    SOCKET=$PWD/socket
    start_snapshotter
    local invalid=3 not_found=5 exists=6 precondition=9 unimplemented=12 line
    while read -ra line; do
        same "${line[*]:1} $(call "$SOCKET" "${line[@]:1}")" "${line[*]:1} ${line[0]}"
    done <<END
$not_found Prepare 2=a 3=missing
$invalid Prepare
0 Prepare 2=a
$exists View 2=a
$invalid Prepare 2=b 3=a
$exists Commit 2=a 3=a
0 Commit 2=base 3=a
$not_found Stat 2=a
$precondition Mounts 2=base
0 View 2=view 3=base
$precondition Commit 2=other 3=view
$precondition Remove 2=base
$invalid List 2=name=x
0 Remove 2=view
$not_found Usage 2=view
0 Remove 2=base
0 Cleanup
$unimplemented Other
END
    has_no_snapshots
}

test_the_socket_is_private_and_nothing_else_listens() { # as root
    umask 0
    mkdir -m 777 /run/plyfs-snapshotter
    start_snapshotter
    same "$(stat -c '%a %U' "$SOCKET" store/snapshots | xargs)" '600 root 700 root'
    exits 7 as_user curl --unix-socket "$SOCKET" http://localhost/
    same "$(ss -Hltun)" ''
    stop_snapshotter TERM
    [[ ! -e $SOCKET ]]

    start_snapshotter --metrics 127.0.0.1:9334 --cache-size '1.5 GiB' --json >report
    same "$(jq --raw-output '.socket, .store, .metrics' report | xargs)" "$SOCKET $PWD/store 127.0.0.1:9334"
    call "$SOCKET" Prepare 2=a && call "$SOCKET" Stat 2=b
    same "$(metric 'snapshots{kind="active"}') $(metric 'calls_total{method="Stat",code="NotFound"}')" '1 1'
    same "$(metric cache_limit_bytes) $(metric fetched_bytes_total)" "$((3 << 29)) 0"
}

test_bad_input_gets_a_way_out() { # as root
    start_snapshotter
    call "$SOCKET" Prepare 2=a
    exits 1 plyfs snapshotter --socket other --store store && said 'another snapshotter' --store
    exits 1 plyfs snapshotter --socket "$SOCKET" --store second && said 'another program listens'
    exits 1 plyfs snapshotter --socket top/both --store second && said 'is no socket'
    exits 1 plyfs snapshotter --socket other --store a,b && said 'containerd cannot mount'
    exits 1 plyfs snapshotter --socket other --store top && said 'not an image store'
    exits 1 plyfs snapshotter --socket other --authfile missing && said --authfile
    exits 2 plyfs snapshotter --socket other --metrics 9334 && said 127.0.0.1:9334
    exits 2 plyfs snapshotter --socket other --lazy-from example.com/app:1 && said 'no tag'
    answers && stop_snapshotter TERM

    sed -i 's/"version":1/"version":2/' store/snapshots/1/record
    exits 1 plyfs snapshotter --socket other --store store && said 'version 2' 'newer plyfs'
    echo '{' >store/snapshots/1/record
    exits 1 plyfs snapshotter --socket other --store store && said snapshots/1/record damaged
    [[ -d store/snapshots/1/fs ]]
}

test_any_tree_is_measured_and_removed() { # as root
    ulimit -n 256
    start_snapshotter
    call "$SOCKET" Prepare 2=a
    (cd store/snapshots/1/fs && perl -e 'mkdir "d" and chdir "d" or die for 1 .. 3000')
    ln -s "$PWD/base" store/snapshots/1/fs/link
    mount --bind --mkdir top store/snapshots/1/fs/mounted
    same "$(call "$SOCKET" Usage 2=a) $(call "$SOCKET" Remove 2=a) $(call "$SOCKET" Cleanup)" '0 0 0'
    has_no_snapshots
    same "$(cat top/both base/both | xargs)" 'top base'
}

test_a_power_cut_keeps_what_was_committed() { # as root
    truncate -s 64M disk && mkfs.ext4 -q disk && mount --mkdir -o loop disk store
    start_snapshotter
    call "$SOCKET" Prepare 2=a
    seq 1000 >store/snapshots/1/fs/file
    call "$SOCKET" Commit 2=layer 3=a && call "$SOCKET" Prepare 2=kept 3=layer
    call "$SOCKET" Prepare 2=removed && call "$SOCKET" Remove 2=removed
    xfs_io -x -c shutdown store
    stop_snapshotter KILL
    umount store && mount -o loop disk store
    start_snapshotter
    same "$(for key in a layer kept removed; do call "$SOCKET" Stat "2=$key"; done | xargs)" '5 0 0 5'
    cmp store/snapshots/1/fs/file <(seq 1000)
    eventually test ! -e store/snapshots/3
}

test_a_full_disk_loses_no_snapshot() { # as root
    mount --mkdir -t tmpfs -o size=1M tmpfs store
    start_snapshotter
    call "$SOCKET" Prepare 2=a
    exits 1 cp /dev/zero store/snapshots/1/fs/all
    same "$(call "$SOCKET" Prepare 2=b) $(call "$SOCKET" Commit 2=layer 3=a)" '2 2'
    contains "$(<snapshotter.log)" 'No space left'
    stop_snapshotter KILL && start_snapshotter
    same "$(call "$SOCKET" Stat 2=b) $(call "$SOCKET" Stat 2=layer) $(call "$SOCKET" Mounts 2=a)" '5 5 0'
    same "$(call "$SOCKET" Remove 2=a) $(call "$SOCKET" Cleanup)" '0 0'
    has_no_snapshots
    same "$(call "$SOCKET" Prepare 2=b)" 0
}
