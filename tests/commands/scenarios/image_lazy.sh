#!/bin/bash
# `image pull --lazy` and `push --lazy`, against Debian's docker-registry behind plyfs-bad-registry.
# What an image must show is the folder that it was made from, or what umoci unpacks.
# shellcheck disable=SC2317  # Checks are called through their names.
# shellcheck source=tests/commands/scenarios/image_registry.sh
. /tmp/tests/scenarios/image_registry.sh

RELAY=127.0.0.1:5001
APP=$RELAY/app
TABLE_DIGEST=containerd.io/snapshot/stargz/toc.digest
export PLYFS_LAZY_TIMEOUT=20

# `app` in the store `maker` has two layers, and shows what the folder `expected` has.
make_app() {
    local number
    mkdir -p one/{bin,etc,gone,small} two/etc
    cp /tmp/fixtures/guest/busybox one/bin && ln -s busybox one/bin/sh && ln one/bin/busybox one/bin/cat
    for number in {1..40}; do head -c $((number * 500)) /dev/urandom >"one/small/$number"; done
    for number in a b c d; do head -c 1500K /dev/urandom >"one/$number"; done
    { head -c 600K /dev/zero && echo end; } >two/zeros
    echo old | tee one/etc/motd >one/gone/file
    echo new | tee two/etc/motd >"two/$(printf 'long%.0s' {1..40}) é"
    touch two/{empty,.wh.gone}
    for number in one two; do tar -C "$number" --owner 0 --group 0 --sort name -cf "$number.tar" .; done
    cp -a one expected && cp -a two/. expected && rm -r expected/{gone,.wh.gone}
    image oci app one.tar two.tar
    plyfs image import --store maker oci:oci:app app >/dev/null
}

# serve_app [OPTION...]: the options are the relay's.
serve_app() {
    command -v plyfs-bad-registry >/dev/null || fail 'this needs plyfs-bad-registry; build the whole workspace first'
    mkdir -p ~/.config/containers
    printf '[[registry]]\nlocation = "%s"\ninsecure = true\n' "$HOST" "$RELAY" >~/.config/containers/registries.conf
    make_app
    serve
    plyfs-bad-registry "${RELAY#*:}" "${HOST#*:}" faults --seed "$SEED" "$@" >>answers &
    plyfs image push --store maker --lazy app "$HOST/app" >/dev/null
    HOST=$RELAY eventually is_listening
}

# Without the files that eStargz adds, and the root, whose mode is not the image's.
shown() {
    (cd "$1" && find . -mindepth 1 -printf '%p %y %m %l\n' | sort && find . -type f -readable -print0 | sort -z |
        xargs -0r sha256sum) | grep -Ev 'stargz\.index\.json|prefetch\.landmark'
}

shows_app() {
    same "$(shown "$1")" "$(shown expected)"
}

manifest_of() {
    skopeo inspect --raw "docker://$HOST/$1"
}

is_finished() {
    [[ $(listed "$1" .lazy) == false ]] || { sleep 0.1 && false; }
}

fetched() {
    awk '{ sum += $3 } END { print sum + 0 }' answers
}

nothing_came_twice() {
    same "$(sort -k1,1 -k2n answers | awk '$1 == blob && $2 < end { print } { blob = $1; end = $2 + $3 }')" ''
}

fetcher() {
    ss -Hlxp | grep -F socket-1 | grep -oP 'pid=\K\d+' | sed -n 1p
}

kill_fetcher() {
    local pid
    pid=$(fetcher) || return 0
    kill -KILL "$pid"
    eventually has_exited "$pid"
}

# put_manifest TAG: stores stdin as a manifest of `app`.
put_manifest() {
    curl -sSf -X PUT -H "Content-Type: $OCI.manifest.v1+json" --data-binary @- "http://$HOST/v2/app/manifests/$1"
}

# put_blob FILE: prints the fields of its descriptor.
put_blob() {
    local place
    place=$(curl -sSf -X POST -o /dev/null -w '%header{location}' "http://$HOST/v2/app/blobs/uploads/")
    curl -sSf -X PUT -H 'Content-Type: application/octet-stream' --data-binary "@$1" "$place&digest=$(digest_of "$1")"
    echo "{digest: \"$(digest_of "$1")\", size: $(stat -c %s "$1")}"
}

test_only_what_is_read_is_fetched() { # as user
    serve_app --tokens 3
    same "$(plyfs image pull --lazy --cache-size 0 --json "$APP" | jq -c '[.id, .lazy_layers, .whole_layers]')" \
        "[\"$(id_at "docker://$HOST/app")\",2,[]]"
    plyfs mount --image "$APP" --upper upper merged
    same "$(cd merged && find . -type f -size +1400k | sort | xargs)" './a ./b ./bin/busybox ./bin/cat ./c ./d'
    (($(fetched) < 100000)) || fail "a pull and a listing fetched $(fetched) bytes"
    cmp <(tail -c 10 merged/b) <(tail -c 10 one/b)
    # A chunk of 512 KiB, and 256 KiB of neighbours.
    (($(fetched) < 100000 + 768 * 1024)) || fail "the end of a file fetched $(fetched) bytes"
    : >answers
    cat merged/small/* | cmp - <(cat one/small/*)
    (($(wc -l <answers) < 10)) || fail "40 neighbours took $(wc -l <answers) requests"
    # Neither a copy-up nor cp may take what has not arrived for a hole.
    echo more | tee -a merged/c >>expected/c
    cp --sparse=always merged/d copy && cmp copy one/d
    shows_app merged
    same "$(plyfs run --image "$APP" -- /bin/cat /etc/motd)" new
    same "$(listed "$APP" .lazy)" true
    contains "$(plyfs image list)" "$APP (lazy)"
    eventually jq -e '.waits > 0 and .errors == 0 and .fetched_bytes > 6000000' store/lazy/counters
}

test_a_finished_image_is_an_ordinary_one() { # as user
    serve_app
    plyfs image pull --lazy "$APP"
    plyfs mount --image "$APP" merged
    cmp merged/a one/a
    eventually is_finished "$APP"
    nothing_came_twice
    same "$(<store/lazy/log)" ''
    stop
    plyfs image remove "$APP" && plyfs image prune
    # A mount from before goes on, with neither a registry nor a name.
    shows_app merged
    plyfs unmount merged && plyfs image prune
    same "$(find store/{layers,packed,indexes,lazy} -name '????????????????????????????????*')" ''
    serve
    plyfs image pull --lazy "$APP"
    plyfs image pull --store whole "$APP"
    same "$(plyfs image push --json "$APP" "$HOST/copy" | jq -r .digest)" "$(digest_of <(manifest_of app))"
    plyfs image prune && plyfs check
    diff -r whole/layers store/layers && diff -r whole/indexes store/indexes && diff -r whole/images store/images
    same "$(find store/lazy -name '????????????????????????????????*' ! -name '*.finished')" ''
}

test_what_needs_all_of_an_image_waits_for_it() { # as user
    serve_app
    local command number=0
    for command in "image pull $APP" "image export $APP oci:out" "image diff $APP $APP" "vm-disk --image $APP vm" \
        "commit --image $APP --lower top next" "run --image $APP --backend kernel -- /bin/cat /etc/motd" \
        "run --image $APP --commit next --cache -- /bin/cat /etc/motd"; do
        export PLYFS_STORE=$PWD/store$((number++))
        plyfs image pull --lazy --cache-size 0 "$APP"
        # shellcheck disable=SC2086 # several words
        plyfs $command
        is_finished "$APP" || fail "$command left the image lazy"
        plyfs check
    done
    plyfs mount --image next merged
    shows_app merged
}

test_other_layers_are_pulled_whole() { # as user
    serve_app
    manifest_of app | jq 'del(.layers[0].annotations)' | put_manifest mixed
    exits 0 plyfs image pull --lazy --cache-size 0 "$APP:mixed"
    said 'layer 1 was pulled whole: it has no table of contents'
    same "$(listed "$APP:mixed" .lazy)" true
    plyfs mount --image "$APP:mixed" merged && shows_app merged && plyfs unmount merged

    manifest_of app | jq ".layers[].annotations[\"$TABLE_DIGEST\"] = \"$(digest_of one.tar)\"" | put_manifest wrong
    exits 0 plyfs image pull --lazy --store second "$APP:wrong"
    said 'layer 2 was pulled whole: wrong digest of its table'
    echo whole >faults
    exits 0 plyfs image pull --lazy --store third "$APP"
    said 'layer 1 was pulled whole: the registry ignores range requests'
    plyfs mount --store third --image "$APP" merged && shows_app merged
}

test_runs_at_once_fetch_each_byte_once() { # as user
    serve_app
    local run runs=() count=$((SEED == 1 ? 8 : 50))
    for run in $(seq "$count"); do
        { plyfs image pull --lazy "$APP" >/dev/null && plyfs run --image "$APP" -- /bin/cat /a /small/7 /zeros >"out$run"; } &
        runs+=($!)
    done
    for run in "${runs[@]}"; do wait "$run"; done
    for run in $(seq "$count"); do cat one/a one/small/7 two/zeros | cmp - "out$run"; done
    eventually is_finished "$APP"
    # Each pull reads the configuration.
    sed -i "/$(id_at "docker://$HOST/app")/d" answers
    nothing_came_twice
    same "$(fetched)" "$(manifest_of app | jq '[.layers[].size] | add')"
}

test_a_recorded_run_comes_in_one_request() { # as user
    serve_app
    local job=(/bin/cat /small/3 /c /small/39 /small/20)
    plyfs run --store maker --image app --record-reads reads -- "${job[@]}" >expected.out
    same "$(grep -v ^/bin/ reads | xargs)" "${job[*]:1}"
    printf '\r\n/bin/../nowhere\r\nbin/sh\r\n' >>reads
    exits 0 plyfs image push --store maker --lazy --first reads app "$HOST/app:first"
    said 'no file for 1 of the listed paths'
    plyfs image pull --lazy --cache-size 0 "$APP:first"
    : >answers
    plyfs run --image "$APP:first" -- "${job[@]}" | cmp - expected.out
    (($(wc -l <answers) <= 2)) || fail "the run took these requests: $(<answers)"
    plyfs mount --image "$APP:first" merged && shows_app merged
    skopeo copy -q "docker://$HOST/app:first" oci:back:tag
    umoci unpack --rootless --image back:tag bundle
    shows_app bundle/rootfs
    # Layers that have a table keep their digests.
    plyfs image push --lazy "$APP:first" "$HOST/again"
    same "$(manifest_of again | jq -cS .)" "$(manifest_of app:first | jq -cS .)"
    exits 125 plyfs run --record-reads reads -- true
    said '--record-reads needs --image'
    # A cached step reads nothing, and would leave an empty list.
    exits 2 plyfs run --image "$APP:first" --record-reads reads --commit next --cache -- /bin/cat /c
    contains "$(<reads)" /small/39
}

test_a_layer_without_its_folders_is_reordered_unless_one_is_a_symlink() { # as user
    serve_app
    local name
    order() { gzip -dc "back/blobs/$(manifest_of "app:$1" | jq -r '.layers[1].digest | sub(":"; "/")')" | tar -t | xargs; }
    mkdir -p base/usr/lib && ln -s usr/lib base/lib && tar -C base -cf base.tar lib usr
    layer top usr/lib/a=a usr/lib/b=b lib/b=last
    tar -C top.d -cf plain.tar usr/lib/{a,b} && tar -C top.d -cf linked.tar usr/lib/{a,b} lib/b
    for name in plain linked; do
        image oci "$name" base.tar "$name.tar"
        plyfs image import --store maker "oci:oci:$name" "$name"
        exits 0 plyfs image push --store maker --lazy --first <(echo /usr/lib/b) "$name" "$HOST/app:$name"
        [[ $name == plain ]] || said 'layer 2 may depend on the order'
        skopeo copy -q "docker://$HOST/app:$name" "oci:back:$name"
    done
    same "$(order plain)" 'usr/lib/b .prefetch.landmark usr/lib/a stargz.index.json'
    same "$(order linked)" '.no.prefetch.landmark usr/lib/a usr/lib/b lib/b stargz.index.json'
}

test_a_removed_image_is_no_longer_fetched() { # as user
    serve_app
    export PLYFS_LAZY_TIMEOUT=3
    has_no_deleted_file() { [[ ! $(find "/proc/$(fetcher)/fd" -lname '*(deleted)') ]]; }
    contains "$(plyfs image pull --lazy --cache-size 0 "$APP")" '2 new'
    contains "$(plyfs image pull --lazy "docker://$APP")" '0 new'
    exits 1 plyfs image pull --lazy --cache-size 10Gi "$APP:missing"
    same "$(<store/lazy/limit)" 0
    plyfs image pull --lazy --cache-size 10Gi "$APP" && echo busy >faults
    plyfs image remove "docker://$APP"
    sleep 1 && rm faults && : >answers && sleep 2
    same "$(fetched)" 0
    same "$(plyfs image prune --json | jq .layers)" 2
    kill -0 "$(fetcher)"
    eventually has_no_deleted_file
    kill -0 "$(fetcher)"
}

test_any_registry_of_an_image_can_give_its_rest() { # as user
    serve_app
    plyfs image pull --lazy --cache-size 0 "$HOST/app"
    plyfs image pull --lazy "$APP"
    echo drop >faults
    plyfs run --image "$HOST/app" -- /bin/cat /a | cmp - one/a
}

test_the_fetcher_signs_in_as_the_pull_did() { # as user
    serve_app
    # This starts it, with no login in its environment.
    plyfs image pull --lazy --cache-size 0 "$APP"
    stop
    perl -e 'print "me:", crypt("secret", q($2b$04$) . "." x 22), "\n"' >passwords
    serve REGISTRY_AUTH_HTPASSWD_{PATH=passwords,REALM=test}
    skopeo login --authfile docker/config.json -u me -p secret "$HOST"
    exits 1 plyfs image pull --lazy --authfile <(cat docker/config.json) "$HOST/app"
    said 'needs its login again later'
    DOCKER_CONFIG=docker plyfs image pull --lazy "$HOST/app"
    plyfs run --image "$HOST/app" -- /bin/cat /a | cmp - one/a
}

test_a_step_waits_for_its_image_before_it_runs() { # as user
    serve_app
    export PLYFS_LAZY_TIMEOUT=1
    plyfs image pull --lazy --cache-size 0 "$APP"
    plyfs run --image "$APP" -- /bin/sh -c 'echo ran >&2'
    echo gone >faults
    exits 125 plyfs run --image "$APP" --commit next -- /bin/sh -c 'echo ran >&2'
    said 'cannot fetch the rest'
    [[ $(<~/stderr) != *ran$'\n'* ]] || fail 'the command ran, and its work was lost'
}

test_a_push_keeps_what_a_layer_means() { # as root
    serve_app
    # Its second `f` must stay last, and no table can hold the other two layers.
    layer twice f=first other=x && echo second >twice.d/f && tar -C twice.d -rf twice.tar ./f
    mkdir sparse && truncate -s 1M sparse/file && echo end >>sparse/file && tar -C sparse --sparse -cf sparse.tar .
    layer latin $'caf\xe9=x'
    image oci odd twice.tar sparse.tar latin.tar
    plyfs image import --store maker oci:oci:odd odd
    exits 0 plyfs image push --store maker --lazy --first <(echo /f) odd "$HOST/app:odd"
    said 'keeps that order' 'layer 2 has no table of contents: it has a sparse file' 'layer 3 has no table of contents: it has a name that is not UTF-8'
    plyfs image pull --lazy --cache-size 0 "$APP:odd"
    plyfs mount --image "$APP:odd" merged
    same "$(cat merged/f merged/caf*)" $'second\nx'
    cmp merged/file sparse/file
}

test_a_bad_registry_gives_eio_until_it_is_back() { # as user
    serve_app
    export PLYFS_LAZY_TIMEOUT=1
    local fault log=~/.local/state/plyfs/server.log
    local -A causes=([blank]='failing their check' [silence]='does not answer' [drip]='too slow' [drop]='gave up after 1s'
        [misplace]='another range' [busy]=503 [gone]=404)
    for fault in "${!causes[@]}"; do
        export PLYFS_STORE=$PWD/store-$fault
        plyfs image pull --lazy --cache-size 0 "$APP"
        plyfs mount --image "$APP" merged
        cmp merged/etc/motd two/etc/motd
        echo "$fault" >faults
        exits 1 timeout 10 head -c 1 merged/a
        said 'Input/output error'
        same "$(wc -l <"$log")" 1
        contains "$(<"$log")" "of $APP" "${causes[$fault]}"
        cmp merged/etc/motd two/etc/motd
        rm faults "$log"
        sleep 0.5 && eventually cmp -s merged/a one/a
        plyfs unmount merged
        kill_fetcher
        rm -f "$log"
    done
}

test_a_flaky_registry_gives_no_wrong_byte() { # as user
    serve_app --tokens 5
    export PLYFS_LAZY_TIMEOUT=2
    local file round
    # read_all: a read may fail, but all that it gives is right.
    read_all() {
        for file in a b c d bin/busybox small/{1,9,40} zeros; do
            timeout 30 cat "merged/$file" >got 2>/dev/null || same $? 1
            cmp -n "$(stat -c %s got)" got "expected/$file"
        done
    }
    for round in 'corrupt corrupt blank none none' 'truncate short stall drop silence busy misplace corrupt none' \
        'whole corrupt truncate'; do
        export PLYFS_STORE=$PWD/store-${round%% *}
        plyfs image pull --lazy --cache-size 0 "$APP"
        plyfs mount --image "$APP" merged
        echo "$round" >faults
        read_all
        rm faults
        sleep 0.5 && eventually cmp -s merged/a one/a
        shows_app merged
        plyfs image export "$APP" oci:out && plyfs check
        plyfs unmount merged
    done
    # Nobody reads what the background fetches, so only the blob's digest shows this damage.
    export PLYFS_STORE=$PWD/store
    plyfs image pull --lazy --cache-size 0 "$APP"
    echo corrupt >faults
    exits 1 plyfs image export "$APP" oci:out
    said 'keeps having the wrong digest'
    same "$(find store/layers -type f -size +1000k)" ''
    rm faults
    plyfs image export "$APP" oci:out && plyfs check
}

test_a_waiting_read_can_be_interrupted() { # as user
    serve_app
    export PLYFS_LAZY_TIMEOUT=1h
    plyfs image pull --lazy --cache-size 0 "$APP"
    mkdir second && plyfs mount --image "$APP" second && cat second/{bin/busybox,etc/motd} >/dev/null
    plyfs mount --image "$APP" --upper upper merged
    echo silence >faults
    exits 124 timeout 0.5 cat merged/a
    exits 124 timeout 0.5 sh -c 'echo more >>merged/b'
    same "$(<merged/etc/motd)" new
    plyfs unmount merged
    exits 124 timeout 0.5 plyfs run --image "$APP" -- /bin/cat /a
    same "$(ls upper)" ''
}

test_a_kill_loses_only_what_was_in_flight() { # as user
    serve_app
    plyfs image pull --lazy --cache-size 0 "$APP"
    plyfs mount --image "$APP" merged
    : >answers
    cmp merged/a one/a
    echo silence >faults
    cmp merged/b one/b &
    local reader=$!
    sleep 0.3
    rm faults && kill_fetcher
    wait "$reader"
    shows_app merged
    nothing_came_twice
    # A power cut can leave anything in files that were not synced.
    plyfs image pull --lazy --cache-size 1G "$APP" && kill_fetcher
    plyfs unmount merged
    for file in store/lazy/*.{data,partial}; do
        dd if=/dev/urandom of="$file" bs=100K seek=1 count=20 conv=notrunc status=none
    done
    plyfs mount --image "$APP" merged && shows_app merged
    eventually is_finished "$APP"
    plyfs check
}

test_a_full_disk_gives_eio_until_there_is_room() { # as root
    serve_app
    export PLYFS_LAZY_TIMEOUT=1
    mkdir store && mount -t tmpfs -o size=2M tmpfs store
    plyfs image pull --lazy --cache-size 0 "$APP"
    plyfs mount --image "$APP" merged
    exits 1 cat merged/{a,b} >/dev/null
    said 'Input/output error'
    contains "$(cat ~/.local/state/plyfs/server.log)" 'No space left'
    mount -o remount,size=100M store
    eventually cmp -s merged/b one/b
    shows_app merged
    plyfs image pull "$APP" && plyfs check
}

test_the_cache_keeps_to_its_limit() { # as user
    serve_app
    local other=$RELAY/app:other
    layer other "big=$(head -c 2M /dev/urandom | base64)"
    plyfs image import --store maker other.tar other
    plyfs image push --store maker --lazy other "$HOST/app:other"
    is_within() { (($(du -sk store/lazy | cut -f1) <= $1)); }
    plyfs image pull --lazy --cache-size 5M "$APP"
    plyfs mount --image "$APP" merged
    # What is mounted stays, however much it is, and also if it has not been read yet.
    cat merged/{a,b,c,d} >/dev/null && sleep 0.5
    shows_app merged
    nothing_came_twice
    sleep 0.3
    ! is_within 10000 || fail 'a mounted layer was evicted'
    plyfs unmount merged
    plyfs image pull --lazy --cache-size 4M "$other"
    eventually is_within 4096
    plyfs mount --image "$other" merged && cmp merged/big other.d/big && plyfs unmount merged
    plyfs mount --image "$APP" merged && shows_app merged && plyfs unmount merged
    same "$(listed "$APP" .lazy) $(listed "$other" .lazy)" 'true true'
    plyfs image pull --lazy --cache-size none "$other"
    eventually is_finished "$other" && eventually is_finished "$APP"
    eventually is_within 500
    exits 2 plyfs image pull --lazy --cache-size much "$other"
}

test_a_lying_image_poisons_no_other() { # as user
    serve_app
    # The same configuration as `app`, and so its ID and diff IDs, but a top layer of its own.
    layer evil etc/motd=evil
    plyfs image import --store maker evil.tar evil
    plyfs image push --store maker --lazy evil "$HOST/app:evil"
    manifest_of app | jq ".layers[1] = $(manifest_of app:evil | jq .layers[0])" | put_manifest liar
    plyfs image pull --lazy "$APP:liar"
    same "$(plyfs run --image "$APP:liar" -- /bin/cat /etc/motd)" evil
    exits 125 plyfs run --image "$APP:liar" --commit next --cache -- /bin/cat /etc/motd
    said 'wrong diff ID'
    plyfs image pull --lazy "$APP"
    plyfs mount --image "$APP" merged && shows_app merged && plyfs unmount merged

    # A layer whose table shows /etc/motd under another name than its tar does.
    local blob offset size option
    blob=$(manifest_of app | jq -r .layers[1].digest)
    curl -sSf "http://$HOST/v2/app/blobs/$blob" >honest.gz
    offset=$((16#$(tail -c 35 honest.gz | head -c 16)))
    tail -c +$((offset + 1)) honest.gz | tar -xzO | sed 's|etc/motd|etc/lied|' >stargz.index.json
    { head -c "$offset" honest.gz && tar -cb 1 stargz.index.json | gzip && tail -c 51 honest.gz; } >two-faced.gz
    skopeo inspect --config --raw "docker://$HOST/app" | jq ".rootfs.diff_ids[1] = \"$(digest_of <(zcat two-faced.gz))\"" >config
    size=$(put_blob two-faced.gz)
    manifest_of app | jq ".config += $(put_blob config) | .layers[1] += $size |
        .layers[1].annotations[\"$TABLE_DIGEST\"] = \"$(digest_of stargz.index.json)\"" >two-faced.json
    put_manifest two-faced <two-faced.json
    jq 'del(.layers[].annotations)' two-faced.json | put_manifest tar
    plyfs image pull --lazy --cache-size 0 "$APP:two-faced"
    same "$(plyfs run --image "$APP:two-faced" -- /bin/cat /etc/lied)" new
    plyfs image export "$APP:two-faced" oci:out
    contains "$(<store/lazy/log)" 'disagrees with its tar'
    plyfs image pull "$APP:tar"
    for blob in tar two-faced; do
        plyfs mount --image "$APP:$blob" merged && shows_app merged && plyfs unmount merged
    done
    # Nor does a push of another image with that layer hand the table on.
    plyfs commit --image "$APP:tar" --change 'ENV B=c' own
    for option in --lazy --json; do
        plyfs image push "$option" own "$HOST/app:own"
        plyfs image pull --lazy --cache-size 0 --store "store$option" "$APP:own"
        plyfs mount --store "store$option" --image "$APP:own" merged && shows_app merged && plyfs unmount merged
    done
}

test_damaged_or_newer_files_are_refused() { # as user
    serve_app
    plyfs image pull --lazy --cache-size 0 "$APP"
    truncate -s -72 store/lazy/*.chunks
    plyfs mount --image "$APP" merged
    exits 1 cat merged/a
    contains "$(cat ~/.local/state/plyfs/server.log)" 'pull the image again'
    plyfs image pull --lazy "$APP"
    same "$(plyfs run --image "$APP" -- /bin/cat /etc/motd)" new
    sed -i 's/"version":1/"version":2/' store/lazy/*.plan
    exits 1 plyfs image export "$APP" oci:out
    said 'newer plyfs'
}

test_odd_entries_read_the_same_lazily() { # as root
    serve_app
    # described FOLDER: all but inode numbers, which a mount makes up.
    described() (
        cd "$1" || exit
        find . -printf '%p %y %m %U:%G %s %n %T@ %l\n' | sort
        stat -c '%t:%T' null disk && getfattr -Rhdm- . && tree_of .
    )
    (
        cd two || exit
        mknod null c 1 3 && mknod disk b 259 70000 && mkfifo pipe
        ln zeros etc/linked && ln -s "$(printf 'far/%.0s' {1..50})" link && chown -h 3000000:7 link
        setcap cap_net_raw=ep zeros && setfattr -n user.note -v 0x00ff etc && setfacl -m u:5:r empty && chmod 6755 etc/motd
        touch etc/.wh..wh..opq
    )
    # An older skopeo drops any further padding, and with it the diff ID.
    for name in one two; do tar -C "$name" -b 1 --xattrs --xattrs-include='*' --format pax -cf "$name.tar" .; done
    image odd odd one.tar two.tar
    plyfs image import --store maker oci:odd:odd odd
    plyfs image push --store maker --lazy odd "$HOST/estargz"
    # Its table has local times.
    TZ=Asia/Kolkata skopeo copy -q --dest-compress-format zstd:chunked oci:odd:odd "docker://$HOST/chunked"
    mkdir whole
    for name in estargz chunked; do
        same "$(plyfs image pull --lazy --cache-size 0 --json "$HOST/$name" | jq .lazy_layers)" 2
        plyfs image pull --store all "$HOST/$name"
        plyfs mount --image "$HOST/$name" merged
        plyfs mount --store all --image "$HOST/$name" whole
        same "$(described merged)" "$(described whole)"
        same "$(listed "$HOST/$name" .lazy)" true
        plyfs unmount merged && plyfs unmount whole
    done
}
