#!/bin/bash
# Remote snapshots: containerd's containers on images that plyfs pulls lazily.
# shellcheck disable=SC2317  # Checks are called through their names.
# shellcheck source=tests/commands/scenarios/snapshotter.sh
. /tmp/tests/scenarios/snapshotter.sh

APP=$HOST/app:lazy BASE=$HOST/base:lazy

publish_images() {
    local name
    runnable_images
    serve
    for name in app base; do
        plyfs image import --store maker "oci:oci:$name" "$name"
        plyfs image push --store maker --tls-verify=false --lazy "$name" "$HOST/$name:lazy"
    done >/dev/null
}

# start_all [OPTION...]: with `app` and `base` in a registry. The options are the snapshotter's.
# The images stay lazy while the cache is too small for them.
start_all() {
    publish_images
    start_snapshotter --tls-verify=false --metrics 127.0.0.1:9334 "$@"
    start_containerd
}

raw() {
    skopeo inspect --tls-verify=false --raw "${@:2}" "docker://$1"
}

# pull REFERENCE: as Kubernetes does. The `ctr` of containerd 1.6 sends no labels, so for that this
# makes the same calls to containerd. That `ctr` also fetches the blobs, but with no range request,
# and unpacks only those that plyfs declines.
pull() {
    is_containerd_2 && { ctr images pull --plain-http "$1" >/dev/null; return; }
    local id chain='' parent label=4=containerd.io/snapshot
    ctr content fetch --plain-http "$1" >/dev/null
    for id in $(raw "$1" --config | jq --raw-output '.rootfs.diff_ids[]'); do
        parent=$chain chain=$id
        [[ ! $parent ]] || chain=$(digest_of <(echo -n "$parent $id"))
        # The image keeps each snapshot from being collected.
        ctr content label "$(raw "$1" | jq --raw-output .config.digest)" \
            "containerd.io/gc.ref.snapshot.plyfs/${chain#*:}=$chain" >/dev/null
        [[ $(call "$CONTAINERD_ADDRESS" Prepare 1=plyfs "2=extract-$RANDOM $chain" "3=$parent" "$label.ref=$chain" \
            "$label/cri.image-ref=$1" "$label/cri.manifest-digest=$(digest_of <(raw "$1"))") == 6 ]] ||
            { ctr images pull --plain-http "$1" >/dev/null; return; }
    done
}

# The filesystems that the snapshotter has mounted.
lowers() {
    findmnt --list --noheadings --output FSTYPE,TARGET | awk '/store\/snapshots/ { print $1 }' | sort | xargs
}

has_arrived() {
    [[ $(plyfs image list --json | jq 'any(.lazy)') == false ]]
}

is_empty() {
    has_no_snapshots && [[ ! $(lowers) && ! $(find store -type f -name '????????????????????????????????*') ]]
}

test_a_container_starts_before_its_image_has_arrived() { # as root
    start_all --cache-size 1M
    pull "$APP"
    # Only the manifest and the configuration.
    ! is_containerd_2 || same "$(ctr content list --quiet | wc -l)" 2
    keep_running "$APP" early
    shows_app "$APP"
    same "$(metric remote_snapshots) $(lowers)" '3 fuse.plyfs'
    (($(served_bytes) < $(layer_bytes "$APP") / 2)) || fail "a start took $(served_bytes) bytes"

    stop_snapshotter KILL
    same "$(inside early 'sha256sum </big')" "$(sha256sum <a.d/big)"
    start_snapshotter --tls-verify=false --metrics 127.0.0.1:9334
    eventually is_connected && eventually has_arrived
    (($(metric waits_total) > 0 && $(metric cache_bytes) > 0))
    has_counted_all() { [[ $(metric fetched_bytes_total) == "$(layer_bytes "$APP")" ]]; }
    eventually has_counted_all
    stop
    shows_app "$APP"
    same "$(lowers)" 'erofs fuse.plyfs'
    inside early 'echo more >>/etc/kept'
    same "$(inside early 'cat /etc/kept' | xargs)" 'a more'

    # Its upper was begun over FUSE, and goes on over EROFS.
    ctr tasks delete --force early
    ctr tasks start --detach --null-io early
    same "$(inside early 'cat /etc/kept' | xargs)" 'a more'
    ctr tasks delete --force early && ctr containers delete early
    has_no_server() { [[ $(lowers) == erofs ]]; }
    eventually has_no_server
    ctr images remove --sync "$APP"
    eventually is_empty
}

# All that the running container NAME sees of its image, and what a plain user there may do.
seen_by() (
    local pid
    pid=$(ctr tasks list | awk -v name="$1" '$1 == name { print $2 }')
    nsenter --target "$pid" --mount --setuid 5 --setgid 5 /bin/sh -c 'cat /etc/kept /odd/secret; /odd/setuid /odd/secret' 2>&1
    cd "/proc/$pid/root" || exit
    find . -xdev -type d -printf '%p %m %U:%G\n' -o -printf '%p %y %m %U:%G %n %s %T@ %l\n' | sort
    getfattr --dump --match - odd/*
    stat -c '%t:%T' odd/device && sha256sum big
)

test_a_container_sees_what_it_does_under_overlayfs() { # as root
    mkdir -p odd.d/odd && cd odd.d/odd || exit
    echo secret >secret && ln secret link && ln -s secret symlink && chown 7:8 secret && chmod 600 secret
    install -m 4755 -o 7 /bin/cat setuid
    install /bin/true capable && setcap cap_net_raw=ep capable && setfattr --name user.note --value kept capable
    mknod device c 1 3 && mkfifo pipe
    cd ../.. || exit
    start_all --cache-size 1M
    tar --create --file odd.tar --directory odd.d --xattrs --xattrs-include '*' .
    image oci odd programs.tar a.tar b.tar odd.tar
    plyfs image import --store maker oci:oci:odd odd
    plyfs image push --store maker --tls-verify=false --lazy odd "$APP"
    pull "$APP"
    keep_running "$APP" lazy
    CONTAINERD_SNAPSHOTTER=overlayfs ctr images pull --plain-http "$APP" >/dev/null
    CONTAINERD_SNAPSHOTTER=overlayfs keep_running "$APP" oracle
    seen_by oracle >expected
    contains "$(<expected)" 'secret: Permission denied' $'\nsecret\n' security.capability
    diff expected <(seen_by lazy)
    stop_snapshotter TERM && start_snapshotter && eventually is_connected && eventually has_arrived
    keep_running "$APP" whole
    diff expected <(seen_by whole)
    same "$(lowers)" 'erofs fuse.plyfs'
}

# Sets `chain` and `labels` to those of the only layer of `base`.
describe_base() {
    local label=4=containerd.io/snapshot
    chain=$(raw "$BASE" --config | jq --raw-output '.rootfs.diff_ids[0]')
    labels=("$label.ref=$chain" "$label/cri.image-ref=$BASE" "$label/cri.manifest-digest=$(digest_of <(raw "$BASE"))")
}

test_a_second_repository_of_an_image_can_give_its_rest() { # as root
    publish_images && describe_base
    skopeo copy -q --preserve-digests --{src,dest}-tls-verify=false "docker://$BASE" "docker://$HOST/copy"
    start_snapshotter --tls-verify=false --cache-size 0
    same "$(call "$SOCKET" Prepare 2=first "${labels[@]}")" 6
    rm -r data/docker/registry/v2/repositories/base
    same "$(call "$SOCKET" Prepare 2=second "${labels[@]/$BASE/$HOST/copy}") $(call "$SOCKET" View 2=view "3=$chain")" '6 0'
    cmp store/snapshots/1/lazy/bin/cat /bin/cat
}

test_a_private_registry_needs_the_snapshotters_own_login() { # as root
    publish_images && describe_base && stop
    perl -e 'print "me:", crypt("secret", q($2b$04$) . "." x 22), "\n"' >passwords
    serve REGISTRY_AUTH_HTPASSWD_{PATH=passwords,REALM=test}
    start_snapshotter --tls-verify=false
    same "$(call "$SOCKET" Prepare 2=whole "${labels[@]}")" 0
    contains "$(<snapshotter.log)" 'containerd must pull' 'podman login'

    skopeo login --tls-verify=false --authfile auth.json -u me -p secret "$HOST"
    stop_snapshotter TERM && start_snapshotter --tls-verify=false --authfile auth.json --cache-size 1M
    same "$(call "$SOCKET" Prepare 2=lazy "${labels[@]}") $(call "$SOCKET" View 2=view "3=$chain")" '6 0'
    cmp store/snapshots/2/lazy/bin/cat /bin/cat
}

test_it_works_in_a_user_namespace() { # as userns
    SOCKET=$PWD/socket
    publish_images
    start_snapshotter --tls-verify=false --cache-size 1M
    describe_base
    same "$(call "$SOCKET" Prepare 2=layer "${labels[@]}") $(call "$SOCKET" Prepare 2=root "3=$chain")" '6 0'
    mount -t overlay -o "$(grep -aoE '(work|upper|lower)dir=[^"]*|index=off|userxattr' answer | paste -sd,)" overlay merged
    rm -r merged/lib && mkdir merged/lib && echo more >>merged/bin/cat
    cmp merged/bin/cat <(cat /bin/cat && echo more)
    same "$(ls merged/lib) $(lowers)" ' fuse.plyfs'
}

layer_bytes() {
    raw "$1" | jq '[.layers[].size] | add'
}

# What the registry has sent in answer to range requests.
served_bytes() {
    awk '/"GET \/v2\/.*\/blobs\/.*" 206 / { sum += $10 } END { print sum + 0 }' registry.log
}

test_containers_that_start_together_fetch_each_byte_once() { # as root
    start_all --cache-size 8M
    pull "$APP"
    # It uses every layer, so that the limit evicts none.
    keep_running "$APP" first && inside first 'cat /etc/kept /opaque/new'
    same "$(plyfs image list --json | jq 'all(.lazy)')" true
    local number runs=() count=8
    # That run is one of the long ones.
    ! is_containerd_2 || count=50
    for ((number = 0; number < count; number++)); do
        contained "$APP" /bin/sha256sum /big >"sum$number" &
        runs+=($!)
    done
    for number in "${runs[@]}"; do wait "$number"; done
    same "$(cat sum* | uniq -c | xargs)" "$count $(sha256sum <a.d/big | cut -c-64) /big"
    # With the rest, and so with all bytes, the registry must have sent exactly the layers' size.
    stop_snapshotter TERM && start_snapshotter
    eventually has_arrived
    same "$(served_bytes)" "$(layer_bytes "$APP")"
}

test_an_image_shares_the_lower_snapshots_of_another() { # as root
    start_all --cache-size 1M
    pull "$APP" && pull "$BASE"
    same "$(metric remote_snapshots)" 3
    same "$(contained "$BASE" /bin/sh -c 'ls /big /etc/kept 2>/dev/null; ls /bin/cat')" /bin/cat
    ctr images remove --sync "$APP"
    has_one_layer() { [[ $(plyfs image list --json | jq -c 'map(.layers | length)') == '[1]' ]]; }
    eventually has_one_layer
    same "$(contained "$BASE" /bin/ls /bin/cat)" /bin/cat
    pull "$APP" && shows_app "$APP"
    ctr images remove --sync "$APP" "$BASE"
    eventually is_empty
}

test_other_images_are_left_to_containerd() { # as root
    start_all --lazy-from "http://$HOST/base/" --lazy-from "$HOST/plain"
    skopeo copy -q --dest-tls-verify=false oci:oci:app "docker://$HOST/plain:1"
    local image
    for image in "$HOST/plain:1" "$APP"; do
        pull "$image" && shows_app "$image"
    done
    same "$(metric remote_snapshots) $(lowers)" '0 '
    ctr images remove --sync "$HOST/plain:1" "$APP"
    pull "$BASE"
    same "$(metric remote_snapshots)" 1
    ctr images remove --sync "$BASE"

    # plyfs may not use plain HTTP now, and containerd may.
    stop_snapshotter TERM && start_snapshotter && eventually is_connected
    pull "$APP" && shows_app "$APP"
    same "$(grep -c 'containerd must pull' snapshotter.log) $(lowers)" '1 '
}

# put_image NAME CONFIG-FILTER MANIFEST-FILTER: the image `app`, changed by jq, as app:NAME.
put_image() {
    local place
    raw "$APP" --config | jq "$2" >config
    place=$(curl -sSf -X POST -o /dev/null -w '%header{location}' "http://$HOST/v2/app/blobs/uploads/")
    curl -sSf -X PUT -H 'Content-Type: application/octet-stream' --data-binary @config "$place&digest=$(digest_of config)"
    raw "$APP" | jq "$3 | .config += {digest: \"$(digest_of config)\", size: $(stat -c %s config)}" |
        curl -sSf -X PUT -H "Content-Type: $OCI.manifest.v1+json" --data-binary @- "http://$HOST/v2/app/manifests/$1"
}

test_a_layer_goes_on_a_lazy_one_only_once_that_is_verified() { # as root
    start_all --cache-size 1M
    put_image plain . 'del(.layers[].annotations)'
    # It claims to be `base`, and has another layer.
    put_image false '.rootfs.diff_ids |= .[:1] | del(.history)' '.layers |= .[1:2]'
    pull "$HOST/app:false"
    exits 1 pull "$HOST/app:plain"
    said "$(digest_of <(raw "$HOST/app:false"))" 'diff ID'
    pull "$APP" && shows_app "$APP"
    ctr images remove --sync "$HOST/app:false" "$HOST/app:plain" "$APP"
    eventually is_empty

    pull "$BASE"
    pull "$HOST/app:plain" && shows_app "$HOST/app:plain"
    same "$(metric remote_snapshots) $(lowers)" '1 erofs'
}

test_a_dead_server_or_a_reboot_costs_no_image() { # as root
    start_all --cache-size 1M
    pull "$APP"
    keep_running "$APP" first
    local place=store/snapshots/3/lazy pid
    pid=$(status_of "$place" .pid)
    kill -KILL "$pid" && eventually has_exited "$pid"
    shows_app "$APP"
    ctr tasks delete --force first

    stop_snapshotter KILL && plyfs unmount "$place"
    start_snapshotter --cache-size 1M && eventually is_connected
    ctr tasks start --detach --null-io first
    same "$(inside first 'cat /etc/kept')" a
}
