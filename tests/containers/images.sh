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

# The fields of an image that instructions set, as podman reads them.
settings_of() {
    podman image inspect "$1" | jq --sort-keys --compact-output '.[0].Config
        | .Env |= (map(select(test("^(TERM|container|HOME|HOSTNAME)=") | not)) | sort)
        | del(.Labels["io.buildah.version"]) | with_entries(select(.value | length > 0))'
}

# like ORACLE INSTRUCTION...: `commit` is `podman commit --change`. Before podman 5 that takes
# quotes and variables as plain text, so for those the oracle is `build`, with a Containerfile.
like() {
    local changes=("${@:2}") id
    id=$(configure '{"Env": ["PATH=/bin", "A=1"], "Cmd": ["old"], "WorkingDir": "/srv", "Labels": {"Env": "x"}}')
    changes=("${changes[@]/#/--change=}")
    if [[ $1 == commit ]]; then
        podman commit --quiet "${changes[@]}" "$(podman create "$id")" theirs >/dev/null
    else
        printf '%s\n' "FROM $id" "${@:2}" >context/Containerfile
        podman build --quiet --pull-never --layers=false --tag theirs context >/dev/null
    fi
    plyfs commit --image "$id" "${changes[@]}" ours >/dev/null
    plyfs image export ours oci-archive:ours.tar
    podman load --quiet --input ours.tar >/dev/null
    diff <(settings_of theirs) <(settings_of "$(plyfs image inspect --json ours | jq --raw-output .id)")
}

# shellcheck disable=SC2016 # the instructions expand them
check_instructions() {
    make_base
    mkdir context
    like commit 'ENV B=2' ENV=A=5 'env C=x y' 'CMD a "b c"' 'USER a:b' 'STOPSIGNAL 9' 'LABEL k=v' 'EXPOSE 80'
    like commit 'ENTRYPOINT ["e", "f g"]' 'VOLUME /a /b' 'VOLUME ["/c"]' 'EXPOSE 53/udp' 'WORKDIR /new'
    like commit 'ENTRYPOINT e f' 'CMD=["a"]'
    like commit 'CMD []'
    like build 'ENV B="x y" C=3 PATH=/app:$PATH' 'ENV D two words' 'ENV E=${A}x F=${NONE:-f} G=${A:+g} H=\$A' \
        "ENV I='\$A \"' A=2 J=\$A" 'LABEL a="b c" "d e"=$B Cmd=' 'EXPOSE 80 53/udp' 'WORKDIR rel/../$C' \
        'USER $A' 'STOPSIGNAL SIGINT' 'VOLUME /v$C' 'CMD [ -e /x ] && echo $A'
    diff <(podman history --no-trunc --format json ours | jq 'length') <(plyfs image history --json ours | jq length)
}

# Asks the guide's service, from inside its container.
guestbook_says() {
    podman exec guestbook python3 -c 'import sys, urllib.request as web
print(web.urlopen("http://127.0.0.1:8000", sys.argv[1].encode()).read().decode(), end="")' "$1"
}

# block LANGUAGE NUMBER: that block of the guide, counted from 1.
block() {
    awk -v start="\`\`\`$1" -v wanted="$2" '/^```/ { inside = $0 == start && ++seen == wanted; next } inside' \
        /tmp/tests/build-an-image.md | sed "s/registry.example/$REGISTRY/"
}

# serve_registry [PORT]: starts one as $REGISTRY, which also stands in for Docker Hub.
serve_registry() {
    REGISTRY=127.0.0.1:${1:-5000}
    echo "{version: 0.1, storage: {filesystem: {rootdirectory: $PWD/data}}, http: {addr: '$REGISTRY'}}" >registry.yml
    docker-registry serve registry.yml >registry.log 2>&1 &
    # shellcheck disable=SC2064 # the server's id is known now
    trap "kill $!" EXIT
    printf '[[registry]]\nprefix = "%s"\nlocation = "%s"\ninsecure = true\n' \
        docker.io "$REGISTRY" "$REGISTRY" "$REGISTRY" >.config/containers/registries.conf
    until [[ $(ss -Hltn "sport = ${REGISTRY#*:}") ]]; do sleep 0.05; done
}

# describe COMMAND...: the files of the test image, as a shell that COMMAND starts in it sees them.
# With $ROUNDS_TIMES, their times are whole seconds.
describe() {
    "$@" sh -ec 'set -- /bin /lib /opt /usr /var
        find "$@" -type d -printf "%p %m %U:%G\n" -o -printf "%p %y %m %U:%G %s %n %T@ %l\n" | sort
        find "$@" -type f -print0 | sort -z | xargs -0 sha256sum' |
        perl -pe 's/ \K\d+\.\d{10}(?= )/int($& + 0.5)/e if $ENV{ROUNDS_TIMES}'
}

# reads_the_same_lazily REFERENCE: plyfs shows what podman does, before and after the image is finished.
reads_the_same_lazily() {
    local -x PLYFS_STORE=$PWD/store-${1##*/}
    podman pull --quiet "$1" >/dev/null
    describe podman run --rm "$1" >expected
    [[ $(wc -l <expected) -gt 5000 ]]
    [[ $(plyfs image pull --lazy --cache-size 0 --json "$1" | jq '.layers - .lazy_layers') == 0 ]]
    describe plyfs run --image "$1" -- | diff - expected
    [[ $(plyfs image list --json | jq '.[0].lazy') == true ]]
    plyfs image pull "$1" >/dev/null
    diff /dev/null "$PLYFS_STORE/lazy/log"
    describe plyfs run --image "$1" -- | diff - expected
    [[ $(plyfs image inspect --json "$1" | jq -r .id) == sha256:$(podman inspect --format '{{.Id}}' "$1") ]]
}

check_lazy() {
    serve_registry 5002
    plyfs image import oci:/tmp/fixtures/oci:python python
    plyfs run --image python --record-reads reads -- python3 -c 'import json'
    plyfs image push --lazy --first reads python "$REGISTRY/ours"
    reads_the_same_lazily "$REGISTRY/ours"
    [[ $(podman run --rm "$REGISTRY/ours" python3 -c 'import json; print(json.dumps([1]))') == '[1]' ]]
    describe plyfs run --image python -- | diff - expected

    load_image python
    # An older podman drops the padding of GNU tar, and with it the diff ID. Its own tars have none.
    podman commit --quiet --squash "$(podman create python)" flat
    podman push --quiet --compression-format zstd:chunked flat "$REGISTRY/podmans"
    reads_the_same_lazily "$REGISTRY/podmans"
}

check_guide() {
    local number
    serve_registry
    skopeo copy --quiet oci:/tmp/fixtures/oci:python "docker://$REGISTRY/library/python:3-slim"
    mkdir src
    block python 1 >src/guestbook.py

    hits() {
        block sh 2 | bash >build.log 2>&1 || { cat build.log >&2 && return 1; }
        grep -c '^plyfs: cache hit' build.log || true
    }
    block sh 1 | bash -e
    [[ $(hits) == 0 ]]
    [[ $(hits) == 4 ]]
    echo '# edited' >>src/guestbook.py
    [[ $(hits) == 1 ]]
    for number in 3 4 5 6; do block sh "$number" | bash -e; done
    [[ ! $(block sh 7) ]]

    for _ in {1..100}; do guestbook_says first 2>/dev/null && break; done
    [[ $(guestbook_says second) == $'first\nsecond' ]]
    [[ $(podman exec guestbook sh -c 'id -un; tail -n 1 guestbook.py; test -e /src || echo clean' | xargs) == \
        'www-data # edited clean' ]]
    podman rm --force --time 0 guestbook
}
