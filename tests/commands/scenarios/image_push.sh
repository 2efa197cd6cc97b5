#!/bin/bash
# `image pull` and `push`, and registries.conf, against Debian's docker-registry on loopback.
# shellcheck source=tests/commands/scenarios/image_registry.sh
. /tmp/tests/scenarios/image_registry.sh

OTHER=127.0.0.1:5001
CONF=$HOME/.config/containers/registries.conf

# configure LINE...: both registries are insecure, unless a line says more about one.
configure() {
    mkdir -p "$CONF.d"
    printf '[[registry]]\nlocation = "%s"\ninsecure = true\n' "$HOST" "$OTHER" >"$CONF"
    printf '%s\n' "$@" >"$CONF.d/more.conf"
}

serve_both() {
    configure
    serve
    mkdir other && cd other && HOST=$OTHER serve && cd ..
}

raw() {
    skopeo inspect --raw "docker://$1"
}

test_a_pulled_image_keeps_its_digests() { # as root
    two_images
    serve_both
    local form digest
    for form in '--format v2s2' '--format oci' '--dest-compress-format zstd'; do
        # shellcheck disable=SC2086 # two words
        skopeo copy -q $form oci:oci:one "docker://$HOST/${form##* }:1"
        digest=$(digest_of <(raw "$HOST/${form##* }:1"))
        same "$(plyfs image pull --json "$HOST/${form##* }:1" | jq -r .digest)" "$digest"
        plyfs image tag "$HOST/${form##* }:1" "$OTHER/copy:${form##* }"
        plyfs image remove "$HOST/${form##* }:1" && plyfs image prune
        same "$(plyfs image push --json "$OTHER/copy:${form##* }" | jq -r .digest)" "$digest"
        same "$(digest_of <(raw "$OTHER/copy:${form##* }"))" "$digest"
        skopeo copy -q "docker://$OTHER/copy:${form##* }" oci:back:tag
    done
    plyfs check
    plyfs image remove "$OTHER"/copy:{v2s2,oci,zstd} && plyfs image prune
    same "$(find store/{packed,layers} -type f)" ''
}

test_a_push_sends_only_the_new_layer() { # as root
    two_images
    serve_both
    skopeo copy -q --format v2s2 oci:oci:one "docker://$HOST/base"
    plyfs image pull "$HOST/base"
    local before
    before=$(requests GET)
    plyfs image pull "docker://$HOST/base"
    same "$(requests GET)" $((before + 1))
    plyfs commit --image "$HOST/base" --lower top app
    # pushed REFERENCE: how many layers were mounted and sent, and how many were compressed.
    pushed() {
        strace -f -e trace=openat -o calls plyfs image push --json app "$1" | jq -j '.mounted_layers, " ", .sent_layers'
        echo " $(grep -c '\.recipe' calls)"
    }
    before=$(requests PUT)
    same "$(pushed "$HOST/team/app:1")" '2 1 1'
    same "$(requests PUT)" $((before + 2))
    same "$(pushed "$HOST/team/app:2")" '0 0 0'
    same "$(pushed "$HOST/third")" '3 0 0'
    same "$(pushed "$OTHER/app")" '0 3 1'
    # A registry that has lost the source of a mount gets the blobs.
    rm -r data/docker/registry/v2/repositories/*
    same "$(pushed "$HOST/last")" '0 3 1'
    same "$(raw "$OTHER/app" | jq -c '[.layers[:2][].digest]')" "[\"$(digest_of a.tar.gz)\",\"$(digest_of b.tar.gz)\"]"
    skopeo copy -q "docker://$OTHER/app" oci:back:app
    umoci raw unpack --image back:app tree
    same "$(cat tree/both tree/b)" $'top\nb'
}

test_a_blob_is_believed_only_once_it_was_read() { # as root
    two_images
    serve_both
    plyfs image import oci:oci:one one
    # Its manifest offers c as the blob of the layer b, which the store has.
    cp b.tar false.tar && cp c.tar.gz false.tar.gz
    image oci false a.tar.gz false.tar.gz
    skopeo copy -q oci:oci:false "docker://$HOST/false"
    local before
    before=$(tree_of store)
    exits 1 plyfs image pull "$HOST/false" && said 'layer 2' 'wrong diff ID'
    exits 1 plyfs image pull "$HOST/absent" && said 'manifest unknown'
    exits 1 plyfs image pull 'No Good' && said 'write it as'
    exits 1 plyfs image push one && said 'names no registry'
    exits 1 plyfs image push one "$HOST/app@$(digest_of a.tar)" && said 'to a tag'
    exits 1 plyfs image push absent "$HOST/app" && said 'no image'
    same "$(tree_of store)" "$before"
}

test_damaged_or_newer_notes_and_blobs() { # as root
    two_images
    serve_both
    skopeo copy -q oci:oci:one "docker://$HOST/base"
    plyfs image pull "$HOST/base"
    local blob
    blob=store/packed/$(digest_of a.tar.gz | cut -d: -f2).blob
    echo more >>"$blob"
    exits 1 plyfs check >found && contains "$(<found)" "$blob" 'pull the image again'
    rm "$blob"
    exits 1 plyfs image push "$HOST/base" "$OTHER/base" && said 'pull the image again'
    plyfs image pull "$HOST/base" && plyfs image push "$HOST/base" "$OTHER/base"
    sed -i 's/"version":1/"version":2/' store/packed/*.json
    exits 1 plyfs image prune && said 'newer plyfs'
}

test_names_lead_where_they_do_for_podman() { # as root
    two_images
    serve_both
    skopeo copy -q oci:oci:one "docker://$HOST/team/app:1"
    skopeo copy -q oci:oci:two "docker://$OTHER/team/app:1"
    skopeo copy -q oci:oci:two "docker://$OTHER/only:1"
    # leads NAME one|two|CAUSE LINE...
    leads() {
        configure "${@:3}"
        local theirs
        # It would take a short name for that of an image that it has.
        rm -rf podman /run/podman*
        theirs=$(podman --root "$PWD/podman" --runroot /run/podman --storage-driver vfs --events-backend none \
            --cgroup-manager cgroupfs --tmpdir /run/podman-tmp --network-config-dir /run/podman-net pull -q "$1") || true
        if [[ $2 == @(one|two) ]]; then
            same "$(plyfs image pull --json "$1" | jq -r .id) sha256:$theirs" "$(id_at "oci:oci:$2") $(id_at "oci:oci:$2")"
        else
            exits 1 plyfs image pull "$1" && said "$2"
            same "$theirs" ''
        fi
    }
    local search="unqualified-search-registries = ['$HOST', '$OTHER']"
    local mirrored="[[registry]]"$'\n'"prefix = 'images.test/old'"$'\n'"location = '$HOST/team'"$'\n''insecure = true'
    local mirror="[[registry.mirror]]"$'\n'"insecure = true"$'\n'"location = '$OTHER"
    local blocked="[[registry]]"$'\n'"location = '$HOST'"$'\n''insecure = true'$'\n''blocked = true'
    leads team/app:1 'no registry for short names'
    leads team/app:1 one "$search"
    leads only:1 two "$search"
    leads absent "$OTHER/absent" "$search"
    leads team/app:1 'could mean' "$search" "short-name-mode = 'enforcing'"
    leads short:1 two "$search" "short-name-mode = 'enforcing'" '[aliases]' "short = '$OTHER/team/app'"
    leads images.test/old/app:1 one "$mirrored"
    leads images.test/old/app:1 two "$mirrored" "$mirror/team'"
    leads images.test/old/app:1 one "$mirrored" "$mirror/empty'"
    leads images.test/old/app:1 one "$mirrored" "$mirror/team'" "pull-from-mirror = 'digest-only'"
    leads "$HOST/team/app:1" 'line 1' 'not toml'
    local before
    before=$(wc -l <registry.log)
    leads team/app:1 two "$search" "$blocked"
    leads "$HOST/team/app:1" two "$blocked" "$mirror'"
    leads "$HOST/team/app:1" 'is blocked in' "$blocked"
    exits 1 plyfs image import --tls-verify=false "docker://$HOST/team/app:1" x && said more.conf
    exits 1 plyfs image push only:1 "$HOST/x" && said blocked
    exits 1 plyfs image export only:1 "docker://$HOST/x" && said blocked
    same "$(wc -l <registry.log)" "$before"
    exits 1 plyfs image pull --tls-verify "$OTHER/only:1" && said TLS
}

test_progress_shows_on_a_terminal() { # as root
    two_images
    serve_both
    skopeo copy -q oci:oci:one "docker://$HOST/base"
    contains "$(TERM=xterm script -qec "stty cols 100; plyfs image pull $HOST/base" /dev/null)" 'pulling layer'
    plyfs commit --image "$HOST/base" --lower top app
    contains "$(TERM=xterm script -qec "stty cols 100; plyfs image push app $HOST/app" /dev/null)" 'packing layer 3'
}
