# shellcheck shell=bash
# A registry behind a slow line, for the benchmarks of lazy pulls. Source it in a network namespace
# of its own, with plyfs and plyfs-slow-link on the PATH.

# The same registry, without and with 100 Mbit/s and 20 ms in between.
FAST=127.0.0.1:5000 SLOW=127.0.0.1:5001
# What a start is timed to.
JOB=(python3 -c 'import json')

# serve_registry LAYOUT FOLDER: serves the image of bench/lazy-image, with its files in FOLDER, as
#   python:plain     in ordinary gzip
#   python:lazy      as `push --lazy` writes it
#   python:recorded  the same, with the files that JOB reads first
serve_registry() {
    local port push=(plyfs image push --store "$2/store" --tls-verify=false --lazy)
    registry_folder=$2
    mkdir -p "$2"
    echo "{version: 0.1, storage: {filesystem: {rootdirectory: $2/data}}, http: {addr: '$FAST'}}" >"$2/registry.yml"
    docker-registry serve "$2/registry.yml" >"$2/registry.log" 2>&1 &
    plyfs-slow-link "${SLOW#*:}" "${FAST#*:}" --rate 100 --delay 20 --count "$2/count" >&2 &
    for port in "${FAST#*:}" "${SLOW#*:}"; do
        until [[ $(ss -Hltn "sport = $port") ]]; do sleep 0.05; done
    done
    skopeo copy --quiet --dest-tls-verify=false "oci:$1:python" "docker://$FAST/python:plain"
    plyfs image import --store "$2/store" "oci:$1:python" python
    plyfs run --store "$2/store" --image python --record-reads "$2/reads" -- "${JOB[@]}"
    "${push[@]}" python "$FAST/python:lazy"
    "${push[@]}" --first "$2/reads" python "$FAST/python:recorded"
    rm -r "$2/store"
} >&2

# All that has come through the slow line so far, with the headers.
link_bytes() {
    echo $(($(<"$registry_folder/count")))
}

# image_bytes TAG: the compressed size of its layers.
image_bytes() {
    skopeo inspect --raw --tls-verify=false "docker://$FAST/python:$1" | jq '[.layers[].size] | add'
}

# How many requests for blobs the registry has answered.
blob_requests() {
    grep -c '"GET /v2/python/blobs/' "$registry_folder/registry.log"
}

# clear_store STORE: removes it, and waits until its fetcher has noticed.
clear_store() {
    local lock
    [[ -e $1/lazy/lock ]] || { rm -rf "$1" && return; }
    exec {lock}<"$1/lazy/lock"
    rm "$1/lazy/lock"
    flock "$lock"
    exec {lock}<&-
    rm -r "$1"
}
