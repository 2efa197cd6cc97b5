#!/bin/bash
# Small images for scenarios, made and read without plyfs.

export PLYFS_STORE=/tmp/case/store
OCI=application/vnd.oci.image
NATIVE=$(dpkg --print-architecture)

digest_of() {
    echo "sha256:$(sha256sum <"$1" | cut -c-64)"
}

# layer NAME PATH=TEXT...: writes NAME.tar
layer() {
    local file
    mkdir "$1.d"
    for file in "${@:2}"; do
        mkdir -p "$(dirname "$1.d/${file%%=*}")"
        echo "${file#*=}" >"$1.d/${file%%=*}"
    done
    tar -C "$1.d" --owner 0 --group 0 --sort name -cf "$1.tar" .
}

# blob LAYOUT FILE TYPE [MORE-JSON]: stores the file and prints its descriptor.
blob() {
    local digest
    digest=$(digest_of "$2")
    mkdir -p "$1/blobs/sha256"
    cp "$2" "$1/blobs/${digest/://}"
    echo "{\"mediaType\":\"$OCI.$3\",\"digest\":\"$digest\",\"size\":$(stat -c %s "$2")${4:+,$4}}"
}

# manifest LAYOUT ARCHITECTURE FILE...: prints its descriptor. A.tar.gz is A.tar, compressed.
manifest() {
    local file type ids=() layers=() IFS=,
    for file in "${@:3}"; do
        type=${file##*.tar} && type=${type/.gz/+gzip} && type=${type/.zst/+zstd}
        ids+=("\"$(digest_of "${file%.tar*}.tar")\"")
        layers+=("$(blob "$1" "$file" "layer.v1.tar$type")")
    done
    # The odd spacing shows whether the bytes are kept.
    echo "{ \"os\":\"linux\",  \"architecture\":\"$2\",\"config\":{\"Env\":[\"A=b\"],\"Cmd\":null},
        \"rootfs\":{\"type\":\"layers\",\"diff_ids\":[${ids[*]}]}}" >config.json
    echo "{\"schemaVersion\":2,\"mediaType\":\"$OCI.manifest.v1+json\",\"layers\":[${layers[*]}],
        \"config\":$(blob "$1" config.json config.v1+json)}" >manifest.json
    blob "$1" manifest.json manifest.v1+json "\"platform\":{\"os\":\"linux\",\"architecture\":\"$2\"}"
}

# index LAYOUT DESCRIPTOR...: prints its descriptor.
index() {
    local IFS=,
    echo "{\"schemaVersion\":2,\"mediaType\":\"$OCI.index.v1+json\",\"manifests\":[${*:2}]}" >list.json
    blob "$1" list.json index.v1+json
}

# tag LAYOUT TAG DESCRIPTOR
tag() {
    local old='{"schemaVersion":2}'
    [[ ! -e $1/index.json ]] || old=$(<"$1/index.json")
    echo '{"imageLayoutVersion":"1.0.0"}' >"$1/oci-layout"
    jq ".manifests += [$3 + {annotations: {\"org.opencontainers.image.ref.name\": \"$2\"}}]" \
        <<<"$old" >"$1/index.json"
}

# image LAYOUT TAG FILE...
image() {
    tag "$1" "$2" "$(manifest "$1" "$NATIVE" "${@:3}")"
}

# The layout `oci`, whose tags `one` and `two` share the layer a.
two_images() {
    layer a etc/kept=a etc/gone=a "big=$(seq 12000)"
    layer b etc/.wh.gone= b=b
    layer c c=c
    gzip -k a.tar b.tar c.tar
    image oci one a.tar.gz b.tar.gz
    image oci two a.tar.gz c.tar.gz
}

# listed NAME JQ-FILTER
listed() {
    plyfs image list --json | jq --raw-output --compact-output ".[] | select(.name == \"$1\") | $2"
}

names() {
    plyfs image list --json | jq --raw-output 'map(.name) | join(" ")'
}

# id_at [OPTION...] IMAGE: the digest of its configuration, as skopeo reads it.
id_at() {
    digest_of <(skopeo inspect --config --raw "$@")
}
