# shellcheck shell=bash disable=SC2016 # the image's shell expands them
# Volumes, users and variables under `run`. tests/containers compares how commands start with podman.

# shellcheck source=/dev/null
. /tmp/tests/harness/tiny.sh

# The image `app`, which names the user guest.
import_app() {
    mkdir -p tiny/etc
    echo guest:x:1000:1001::/home/guest:/bin/sh >tiny/etc/passwd
    echo crew:x:77:guest >tiny/etc/group
    import_tiny
    plyfs commit --image tiny --change 'USER guest' app >/dev/null
}

test_writes_go_through_or_fail_or_are_held() { # as root userns user
    import_tiny
    local backend before
    for backend in fuse kernel; do
        before=$(tree_of base)
        exits 0 plyfs run --backend $backend --image tiny -v ./top:/rw -v ./base:/etc/ro:ro -v "$PWD/base:/a/held:O" \
            -v ./base/dir:/second:O -v ./top/both:/both -- sh -ec "
            echo $backend >/rw/new; echo file >/both
            if echo no >/etc/ro/both; then exit 1; fi
            echo held >>/a/held/both; : >/a/held/dir/new; : >/second/other; cat /a/held/both >&3" 3>seen
        said 'Read-only' $'M  both\nA  dir/new\nplyfs: 2 changes to the volume /a/held discarded' \
            $'A  other\nplyfs: 1 change to the volume /second discarded' 'no changes'
        same "$(cat top/new top/both seen | xargs)" "$backend file base held"
        same "$(tree_of base)" "$before"
    done
    exits 0 plyfs run --json --image tiny -v ./base:/v:O -- sh -c ': >/v/new'
    same "$(jq -c 'select(.volume) | [.volume, .host, .changes[].path]' /tmp/home/stderr)" "[\"/v\",\"$PWD/base\",\"new\"]"
}

test_no_volume_enters_a_layer() { # as root user
    import_tiny
    local backend
    for backend in fuse kernel; do
        plyfs run --backend $backend --image tiny --commit next -e SECRET=1 -v ./top:/rw -v ./base:/new/held:O \
            -v ./base/both:/etc/file:ro -- sh -c ': >/rw/a; : >/new/held/b; cat /etc/file >/copy'
        same "$(plyfs image diff next tiny)" 'A  copy'
        same "$(plyfs image inspect --json next | jq -c .config)" '{}'
    done
}

test_a_volume_inside_a_volume_gets_its_place() { # as root user
    import_tiny
    same "$(plyfs run --image tiny -v ./base:/v/x/in:ro -v ./top:/v -- cat /v/x/in/both)" base
    exits 125 plyfs run --image tiny -v ./base:/v/absent -v ./top:/v:ro -- id
    said /v/absent 'read-only folder'
}

test_a_volume_does_not_show_the_runs_own_files() { # as root user
    import_tiny
    local way
    for way in rw ro O; do
        same "$(plyfs run --image tiny -v "/tmp:/t:$way" -- sh -c 'cat /t/case/top/both; echo /t/plyfs-run-*/*')" \
            $'top\n/t/plyfs-run-*/*'
    done
}

test_bad_flags_are_named_and_change_nothing() { # as user
    import_tiny
    local before
    before=$(tree_of ~/.local/share/plyfs)
    refused() { exits 125 plyfs run --image tiny --commit next "${@:2}" -- id && said "$1"; }
    refused 'does not exist' -v ./absent:/v
    refused 'write "./top"' -v top:/v
    refused 'HOST:PATH' -v /top
    refused 'must start with /' -v ./top:v
    refused 'cannot be the root' -v ./top:/etc/..
    refused 'one of the options' -v ./top:/v:ro,O
    refused 'one of the options' -v ./top:/v:U
    refused 'only a folder' -v ./top/both:/v:O
    refused 'two volumes' -v ./top:/v -v ./base:/v/
    refused 'nor a folder a file' -v ./top:/both
    refused 'has no name' -e =1
    refused '"/absent" does not exist' -w /absent
    refused 'no user "ghost"' --user ghost
    refused 'no group "ghosts"' --user 0:ghosts
    refused 'no user "4294967295"' --user 4294967295
    exits 125 plyfs run -v ./top:/v -- true && said --image --allow
    exits 125 plyfs run --user 0 -- true && said --image
    exits 125 plyfs run --image tiny --lower top --apply -v ./base:/v:O -- id && said 'never applied'
    same "$(tree_of ~/.local/share/plyfs)" "$before"
    [[ ! -e absent ]]
}

test_variables_and_the_folder_need_no_image() { # as user
    same "$(plyfs run -e A=1 -w base/dir -- sh -c 'echo "$A $PWD $(cat file)"')" "1 $PWD/base/dir deep"
    same "$(plyfs run -W one -e A=1 -w base/dir -- sh -c 'echo "$A $PWD $(cat file)"')" "1 $PWD/base/dir deep"
    exits 125 plyfs run -W one -v ./top:/v -- true && said --image
    plyfs workspace remove one
}

test_a_user_who_cannot_be_mapped_is_refused() { # as userns user
    import_app
    exits 125 plyfs run --image app -- id
    said '"guest"' /etc/subuid '--user root'
    same "$(plyfs run --image app --user root -- id -u)" 0
}

test_the_images_user_has_no_power() { # as root
    import_app
    check() {
        same "$("$@" plyfs run --image app --commit next -- sh -ec '
            echo "$(id -u) $(id -G) $HOME" >/dev/stdout; : >~/new
            if echo no >/both; then exit 1; fi
            while read -r name value; do [ $name != CapEff: ] || echo $value; done </proc/self/status' | xargs)" \
            '1000 1001 77 /home/guest 0000000000000000'
        same "$("$@" plyfs run --image next -- stat -c %u:%g /home/guest/new)" 1000:1001
    }
    check env
    grant_ids
    check as_user sh -c '"$@" | cat' -
}

test_users_come_from_the_upper_too() { # as root
    import_tiny
    plyfs run --image tiny --upper upper -- sh -c 'echo late:x:5:6::/late:/bin/sh >/users; ln -s ../users /etc/passwd'
    same "$(plyfs run --image tiny --upper upper --user late -- sh -c 'echo $(id -u) $(id -g) $HOME')" '5 6 /late'
}
