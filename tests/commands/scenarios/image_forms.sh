#!/bin/bash
# Images in the forms that other tools write, and exports as other tools read them.
# shellcheck disable=SC2016,SC2088 # the image's shell and plyfs expand them
# shellcheck source=tests/commands/harness/images.sh
. /tmp/tests/harness/images.sh

# saved CONFIG-JSON: the folder `saved`, as `docker save` would fill it with the layer a.tar.
saved() {
    mkdir -p saved
    cp a.tar saved
    printf '{%s,"RootFS":{"Type":"layers","Diff_IDs":["%s"]}}' "$1" "$(digest_of a.tar)" >saved/config.json
    echo '[{"config":"config.json","repoTags":["app:1"],"layers":["a.tar"]}]' >saved/manifest.json
}

test_every_compression_that_tar_reads() { # as user
    layer a "file=$(seq 5000)"
    local program
    for program in gzip bzip2 xz lzip zstd 'zstd --long=30' 'xz --format=lzma'; do
        $program <a.tar >whole
        # As written to a tape or a pipe, and as parallel compressors write it.
        dd if=whole of=padded bs=10240 conv=sync status=none
        { head -c 700 a.tar | $program && tail -c +701 a.tar | $program; } >members
        [[ $program != *lzma ]] || cp whole members
        [[ $program != lzip ]] || cp whole padded
        for source in whole tar:whole padded members; do
            plyfs image import "$source" app
            same "$program $source $(listed app '.layers[]')" "$program $source $(digest_of a.tar)"
        done
        head -c -9 whole >short
        exits 1 plyfs image import tar:short app
    done
    printf '\x04\x22\x4d\x18' >a.lz4
    exits 1 plyfs image import a.lz4 app && said 'lz4 -d'
    : >'BZh91AY&SY'
    tar -cf odd.tar BZh9*
    plyfs image import odd.tar app
}

test_an_image_is_never_taken_for_a_layer() { # as user
    two_images
    skopeo copy -q oci:oci:one dir:copied
    tag all all "$(index all "$(manifest all s390x c.tar)" "$(manifest all "$NATIVE" a.tar b.tar)")"
    skopeo copy -q --all oci:all:all dir:several
    skopeo copy -q oci:oci:one docker-archive:docker.tar
    mkdir unpacked && tar -C unpacked -xf docker.tar
    tar -C copied -cf copied.tar .
    cp -a unpacked both
    echo '{"imageLayoutVersion":"1.0.0"}' >both/oci-layout
    echo '{"schemaVersion":2,"manifests":null}' >both/index.json
    tar -C both -cf empty-index.tar .
    cp all/index.json both
    local source
    for source in copied dir:copied copied.tar several unpacked docker-archive:unpacked empty-index.tar both; do
        plyfs image import "$source" app
        same "$source $(listed app '.layers | join(" ")')" "$source $(digest_of a.tar) $(digest_of b.tar)"
    done
    rm unpacked/manifest.json
    tar -C unpacked -cf old.tar .
    for source in unpacked old.tar; do
        exits 1 plyfs image import $source app && said 'docker save' 'older than'
    done
}

test_a_configuration_means_what_it_does_to_go() { # as user
    layer a file=a
    saved '"OS":"linux","Architecture":"s390x","variant":null,"History":[{"Created_By":"\udc80 '$'\xff''"}],
        "config":{"Env":["A=old"],"WorkingDir":"/srv","Labels":{"env":"kept"}},
        "Config":{"ENV":["A=new",null],"workingdir":null,"cmd":["sh"],"User":null}'
    tar -C saved -cf saved.tar config.json manifest.json a.tar
    plyfs image import saved.tar app
    same "$(listed app .platform)" linux/s390x
    local meaning='.config | [.Env, .WorkingDir, .Cmd, .Labels]' expected
    expected=$(skopeo inspect --config docker-archive:saved.tar | jq -c "$meaning")
    contains "$expected" A=new /srv
    same "$(head -qn 1 store/images/* | jq -c '.process | [.Env, .WorkingDir, .Cmd]')" "$(jq -c '.[:3]' <<<"$expected")"
    plyfs commit --image app --lower top next
    plyfs image export next oci:out
    skopeo inspect --config oci:out >config.json
    same "$(jq -c '[(.rootfs.diff_ids, .history | length), .config.Labels]' config.json)" '[2,2,{"env":"kept"}]'
    same "$(jq -c '.config.Env[0]' config.json)" '"A=new"'
}

test_the_newest_variant_that_runs_is_taken() { # as user
    local offers=() offer asked
    for offer in arm/v5 arm/v6 arm/v8 amd64/v3 amd64/ amd64/v2 arm64/; do
        layer "${offer/\//-}" "file=$offer"
        offers+=("$(manifest oci "${offer%/*}" "${offer/\//-}.tar" | jq -c ".platform.variant = \"${offer#*/}\"")")
    done
    # An index may list anything.
    offers+=('{"mediaType":"application/xml","digest":"'"$(digest_of base/both)"'","size":5}')
    tag oci all "$(index oci "${offers[@]}")"
    for asked in linux/arm/v7=arm-v6 arm/v5=arm-v5 armv7l=arm-v6 linux/arm/8=arm-v8 amd64=amd64- \
        linux/amd64/v4=amd64-v3 Linux/x86_64/v2=amd64-v2 linux/arm64/v8=arm64- arm64/v9=arm64-; do
        plyfs image import --platform "${asked%=*}" oci app
        same "$asked $(listed app '.layers[]')" "$asked $(digest_of "${asked#*=}.tar")"
    done
    exits 1 plyfs image import --platform linux/arm/v4 oci app && said linux/arm/v5
}

test_an_archive_is_the_same_each_time() { # as user
    # The first layer is ready last.
    layer a "big=$(seq 300000)" && layer b b=b && layer c c=c
    image oci one a.tar b.tar c.tar
    plyfs image import oci app
    local form
    for form in docker-archive oci-archive; do
        for _ in 1 2 3; do plyfs image export app "$form:/dev/stdout" | tee "$form.tar" | md5sum; done >sums
        same "$(sort -u sums | wc -l)" 1
    done
    same "$(tar -tf docker-archive.tar | head -3 | cut -c-64)" "$(sha256sum a.tar b.tar c.tar | cut -c-64)"
    same "$(tar -tvf oci-archive.tar | awk 'NR == 1 { print ($3 > 100000) }')" 1
}

test_podman_loads_an_archive_under_its_name() { # as root
    loaded() {
        plyfs image export "$1" "$2" >/dev/null
        podman --root "$PWD/podman" --storage-driver vfs --cgroup-manager cgroupfs --events-backend file load -qi out.tar
    }
    plyfs image import base team/app:1.2
    contains "$(loaded team/app:1.2 oci-archive:out.tar)" /team/app:1.2
    contains "$(loaded team/app:1.2 oci-archive:out.tar:v2)" /team/app:v2
    plyfs image import oci-archive:out.tar:v2 again
    plyfs image import base odd./name
    contains "$(loaded odd./name docker-archive:out.tar)" sha256:
}

test_a_tilde_is_the_home_folder() { # as user
    plyfs image import base app
    plyfs image export app oci:~/layout:v1
    plyfs image export app docker-archive:~/app.tar
    same "$(id_at "oci:$HOME/layout:v1")" "$(listed app .id)"
    plyfs image import --store=~/store oci:~/layout:v1 one
    plyfs image import --store=~/store docker-archive:~/app.tar two
    same "$(PLYFS_STORE=$HOME/store names)" 'one two'
    exits 1 plyfs image export app oci:~root/layout && said 'whole path'
    same "$(find . -maxdepth 1 -name '~*')" ''
}
