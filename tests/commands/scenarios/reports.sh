# shellcheck shell=bash
# status and doctor.

test_status_shows_layers_and_counts() { # as root userns user
    plyfs mount --lower top --lower base --upper upper merged
    same "$(status_of merged '[.backend, .state, .lowers, .upper, .copy_ups]')" \
        "[\"fuse\",\"serving\",[\"$PWD/top\",\"$PWD/base\"],\"$PWD/upper\",0]"
    same "$(<"/proc/$(status_of merged .pid)/comm")" plyfs
    echo more >>merged/both
    mkdir merged/a merged/b
    same "$(status_of merged '[.copy_ups, .requests.mkdir]')" "[1,2]"
    contains "$(plyfs status merged)" "$PWD/base" "copy-ups     1" mkdir
}

test_status_sends_no_request() { # as root user
    local before
    plyfs mount --lower base --upper upper merged
    ln -s merged link
    # A change makes the root's cached attributes stale, so any look at them would be counted.
    mkdir merged/new
    before=$(status_of merged .requests)
    plyfs status
    same "$(status_of link/ .requests)" "$before"
    same "$(status_of "$PWD/merged/." .requests)" "$before"
}

test_status_lists_every_mount() { # as root userns
    same "$(plyfs status --json)" "[]"
    mkdir second
    plyfs mount --lower base merged
    plyfs mount --backend kernel --lower top --lower base second
    same "$(plyfs status --json | jq -c 'map([.backend, .mountpoint])')" \
        "[[\"fuse\",\"$PWD/merged\"],[\"kernel\",\"$PWD/second\"]]"
}

test_status_answers_only_the_owner_and_root() { # as root
    mkdir theirs
    chown "$PLAIN_UID" theirs
    plyfs mount --lower base merged
    as_user plyfs mount --lower base theirs
    exits 1 as_user plyfs status merged
    said "only the user who mounted it"
    same "$(status_of theirs .lowers[0])" "$PWD/base"
}

test_doctor_knows_who_can_do_what() { # as root userns user
    local expected='[]'
    [[ $IDENTITY != user ]] || expected='["kernel mount"]'
    same "$(plyfs doctor --json | jq -c '[.checks[] | select(.works | not) | "\(.backend) \(.command)"]')" \
        "$expected"
}

test_doctor_names_the_way_out() { # as root
    chmod 600 /dev/fuse
    contains "$(as_user plyfs doctor)" "chmod 666 /dev/fuse" "unshare" "kernel  plyfs run    works"
    chmod 666 /dev/fuse
    contains "$(as_user env PATH=/tmp/bin plyfs doctor)" "install the fuse3 package"
}
