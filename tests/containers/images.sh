# shellcheck shell=bash
# The checks in which podman is the oracle for plyfs's own images. ./checks.sh sources this.

# The layout `oci` gets the tag `base`: busybox, ./inside/report, and a few users.
make_base() {
    local program
    mkdir -p root/{bin,mnt,etc,srv,home/app}
    install /tmp/fixtures/guest/busybox /tmp/inside/report root/bin
    for program in sh awk sed xargs sort stat tr grep false; do ln -s busybox "root/bin/$program"; done
    ln -s srv root/link
    printf '%s\n' root:x:0:0:root:/root:/bin/sh daemon:x:1:1::/usr/sbin:/bin/false \
        app:x:1000:1001::/home/app:/bin/sh twin:x:1000:50::/home/twin:/bin/sh \
        homeless:x:1002:1002:::/bin/sh >root/etc/passwd
    printf '%s\n' root:x:0: wheel:x:10:root audio:x:29:app,daemon staff:x:50:twin,app apps:x:1001: >root/etc/group
    tar --create --file root.tar --directory root --owner 0 --group 0 .
    umoci init --layout oci
    umoci new --image oci:base
    umoci raw add-layer --image oci:base root.tar
}

# put FILE: stores it in the layout, and prints the fields of its descriptor.
put() {
    local sum
    sum=$(sha256sum <"$1" | cut -c-64)
    cp "$1" "oci/blobs/sha256/$sum"
    echo "{digest: \"sha256:$sum\", size: $(stat -c %s "$1")}"
}

# configure JSON: gives `base` this configuration, and prints the ID under which both tools have it.
configure() {
    local id
    skopeo inspect --config --raw oci:oci:base | jq ".config = $1" >config.json
    id=$(sha256sum <config.json | cut -c-64)
    if [[ ! -e oci/blobs/sha256/$id ]]; then
        skopeo inspect --raw oci:oci:base | jq ".config += $(put config.json)" >manifest.json
        jq ".manifests[0] += $(put manifest.json)" oci/index.json >index.json
        mv index.json oci
        plyfs image import "oci:$PWD/oci:base" "$id" >/dev/null
        podman pull --quiet oci:oci:base >/dev/null
    fi
    echo "$id"
}

# Prints what the command prints, or that it failed.
outcome() {
    (cd /tmp && TERM=xterm OURS=ours OUR_OTHER=other "$@" 2>>"$HOME/errors" </dev/null) || echo refused
}

check_starts() {
    local row config flags arguments id theirs ours wrong=0 rows=0 own=() podmans=() words=()
    make_base
    mkdir -p /tmp/volume/{inner,b}
    echo guest:x:4321:29::/home/guest:/bin/sh >/tmp/passwd
    while IFS= read -r row; do
        [[ $row && $row != '#'* ]] || continue
        IFS='|' read -r config flags arguments <<<"${row#! }"
        eval "own=($flags) podmans=(${flags/--use-entrypoint/}) words=($arguments)"
        [[ $flags == *--use-entrypoint* || ! ${words[*]} ]] || podmans+=(--entrypoint '')
        id=$(configure "$config")
        : >"$HOME/errors"
        theirs=$(outcome podman run --rm --pull never "${podmans[@]}" "$id" "${words[@]}")
        ours=$(outcome plyfs run --image "$id" "${own[@]}" -- "${words[@]}")
        rows=$((rows + 1))
        if [[ $ours != "$theirs" || $row == !* && $theirs != refused || $row != !* && $theirs != Uid:* ]]; then
            printf '%s\n' "$row" "podman: ${theirs//$'\n'/, }" "plyfs:  ${ours//$'\n'/, }" "$(<"$HOME/errors")" ''
            wrong=$((wrong + 1))
        fi
    done </tmp/tests/starts.txt
    echo "$wrong of $rows rows differ"
    ((wrong == 0 && rows >= 30))
}
