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
    contains "$(jq --raw-output '.history[1].created_by' "$config")" 'echo new'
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

test_the_cached_build_example_skips_what_it_ran() { # as root user
    import_tiny
    local built steps=('echo one >/one' 'cat /one /one >/two')
    build() { printf '%s\n' "$@" | /tmp/examples/cached-build.sh tiny 2>log; }
    built=$(build "${steps[@]}")
    same "$(grep -c ^running log)" 2
    same "$(build "${steps[@]}")" "$built"
    same "$(grep -c ^cached log)" 2
    same "$(plyfs run --image "$built" -- cat /two)" $'one\none'
    built=$(build 'echo other >/one' "${steps[1]}")
    same "$(plyfs run --image "$built" -- cat /two)" $'other\nother'
    exits 1 build "${steps[0]}" false 'echo never >/never'
    same "$(grep -E '^(cached|running)' log | cut -d : -f 1 | xargs)" 'cached running'
}
