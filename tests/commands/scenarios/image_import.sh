#!/bin/bash
# Sources and destinations of images.
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

test_every_source_gives_the_same_image() { # as user
    two_images
    skopeo copy -q oci:oci:one oci-archive:oci.tar
    skopeo copy -q --dest-compress-format zstd --dest-compress oci:oci:one oci:zstd:one
    skopeo copy -q oci:oci:one docker-archive:docker.tar:team/app:1
    gzip -k docker.tar oci.tar
    ln -s oci with:colon
    local source
    for source in oci:oci:one oci:with:colon:one ./oci:one oci:zstd zstd oci-archive:oci.tar oci.tar.gz \
        docker-archive:docker.tar{,:team/app:1,:app:1,:@0} docker.tar docker.tar.gz /dev/stdin; do
        rm -rf store
        plyfs image import "$source" app < <(cat docker.tar.gz)
        same "$(listed app '.layers | join(" ")')" "$(digest_of a.tar) $(digest_of b.tar)"
        [[ $source != *oci* ]] || same "$(listed app .id)" "$(id_at oci:oci:one)"
    done
}

test_a_tar_or_a_folder_is_one_layer() { # as root user
    layer a "file=$(seq 5000)" manifest.json={}
    { head -c 700 a.tar | gzip && tail -c +701 a.tar | gzip; } >members.gz
    local source
    for source in tar:a.tar a.tar tar:members.gz members.gz; do
        plyfs image import "$source" tar
        same "$(listed tar '.layers[]')" "$(digest_of a.tar)"
    done
    plyfs image import dir:base stated
    plyfs image import base bare
    same "$(listed bare .id)" "$(listed stated .id)"
    plyfs image export bare oci:out
    umoci raw unpack --rootless --image out:latest unpacked
    same "$(tree_of unpacked)" "$(tree_of base)"
    exits 1 plyfs image import . self && said "store is inside"
}

test_platforms_in_nested_indexes() { # as user
    layer a f=native && layer b f=other && layer c f=attestation
    local attestation other
    attestation=$(manifest oci "$NATIVE" c.tar |
        jq -c '.annotations["vnd.docker.reference.type"] = "attestation-manifest"')
    other=$(manifest oci s390x b.tar)
    tag oci all "$(index oci "$(index oci "$attestation" "$other" "$(manifest oci "$NATIVE" a.tar)")")"
    plyfs image import oci native
    same "$(listed native '.layers[]')" "$(digest_of a.tar)"
    plyfs image import --platform linux/s390x oci other
    same "$(listed other '[.platform, .layers[]] | join(" ")')" "linux/s390x $(digest_of b.tar)"
    exits 1 plyfs image import --platform riscv64 oci none && said linux/riscv64 linux/s390x
}

test_skopeo_and_podman_accept_each_export() { # as root
    two_images
    image oci twice a.tar.gz b.tar.gz a.tar.gz
    plyfs image import oci:oci:twice app:1
    local id to
    id=$(id_at oci:oci:twice)
    for to in oci:out:1 oci-archive:oci.tar docker-archive:docker.tar; do
        plyfs image export app:1 "$to"
        same "$(id_at "$to")" "$id"
        skopeo copy -q "$to" oci:copy:1
        # It checks each diff ID.
        local podman=(podman --root "$PWD/podman-${to%%:*}" --storage-driver vfs
            --cgroup-manager cgroupfs --events-backend file)
        same "sha256:$("${podman[@]}" pull -q "$to")" "$id"
        same "$("${podman[@]}" inspect -f '{{.RootFS.Layers}}' "$id")" \
            "[$(digest_of a.tar) $(digest_of b.tar) $(digest_of a.tar)]"
    done
    same "$(skopeo list-tags docker-archive:docker.tar | jq -r '.Tags[]')" app:1
    plyfs image export app:1 docker-archive:/dev/stdout | plyfs image import /dev/stdin piped
    same "$(listed piped .id)" "$id"
}

test_an_export_adds_to_a_layout() { # as user
    two_images
    plyfs image import oci:oci:one one
    local number jobs=()
    for number in 1 2 3 4; do
        plyfs image export one "oci:oci:new$number" &
        jobs+=($!)
    done
    for number in "${jobs[@]}"; do wait "$number"; done
    plyfs image export one oci:oci:two
    same "$(umoci list --layout oci | sort | xargs)" "new1 new2 new3 new4 one two"
    same "$(id_at oci:oci:two)" "$(id_at oci:oci:one)"
    exits 1 plyfs image export one oci:base && said "neither empty nor"
    exits 1 plyfs image export one out.tar && said oci-archive:FILE
    exits 1 plyfs image export absent oci:out && said 'no image "absent"'
    [[ ! -e out ]]
}

test_a_bad_source_leaves_the_store_as_it_was() { # as user
    two_images
    plyfs image import c.tar kept
    local before digest blob
    before=$(tree_of store) digest=$(digest_of a.tar.gz) blob=oci/blobs/${digest/://}
    refused() {
        exits 1 plyfs image import "$1" kept && said "${@:2}"
        same "$(tree_of store)" "$before"
    }
    refused oci '"one", "two"'
    refused oci:oci:three 'no tag "three"'
    refused debian:12 docker://
    refused base/both "cannot import"
    refused oci: empty
    refused tar:<(head -c 20000 a.tar.gz) 'entry "./big"'

    # Only the time in the gzip header differs.
    printf '\377\377' | dd of="$blob" bs=1 seek=6 conv=notrunc status=none
    refused oci:oci:one "layer 1 ($digest)" "wrong digest"
    head -c 20000 a.tar.gz >"$blob"
    refused oci:oci:one "layer 1 ($digest)" big truncated
    rm "$blob"
    refused oci:oci:one "layer 1 ($digest)" "No such file"

    cp b.tar.gz a.tar.gz
    image lying only a.tar.gz
    refused lying "layer 1" "wrong diff ID"
    tar -cPf escape.tar --transform 's,.*,../outside,' base/both
    image escaping only b.tar escape.tar
    refused escaping "layer 2" ../outside

    digest=$(id_at oci:oci:two)
    sed -i s/A=b/A=c/ "oci/blobs/${digest/://}"
    refused oci:oci:two "configuration $digest" "wrong digest"
    tar -C oci -c blobs >cut.tar
    refused cut.tar index.json
}
