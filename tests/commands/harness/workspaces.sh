# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# What the scenarios of named workspaces share.

STORE=~/.local/state/plyfs/workspaces

# All that an undo must restore. The names of one file are given as the first of them.
DESCRIBE='find . -mindepth 1 \( -type d -printf "%p %m\n" -o -printf "%p %y %m %l %Ts\n" \) | sort
    find . -type f -printf "%p %i\n" | sort | awk "{ if (!(\$2 in first)) first[\$2] = \$1; print \$1, first[\$2] }"
    find . -type f -readable -print0 | sort -z | xargs -0r cksum
    find . ! -type l -readable -print0 | sort -z | xargs -0 getfattr --dump'

# Makes a project, and goes there.
new_project() {
    mkdir -p project/{src/deep,docs}
    seq 1 30 >project/src/main.c
    local name
    for name in src/deep/a src/deep/b docs/guide old tool; do
        echo "this is $name" >"project/$name"
    done
    ln -s old project/link
    cd project || exit
}

# step WORKSPACE SCRIPT
step() {
    exits 0 plyfs run -W "$1" -- bash -ec "$2"
}

described() {
    (cd "$1" && bash -c "$DESCRIBE")
}

# view_of WORKSPACE
view_of() {
    step "$1" "$DESCRIBE"
}

# alike ACTUAL EXPECTED: as `same`, for long texts.
alike() {
    diff <(echo "$1") <(echo "$2") >&2 || fail "the trees differ"
}

server_of() {
    pgrep --full --exact "[^ ]*plyfs workspace serve $1"
}

has_no_server() {
    flock --nonblock "$STORE/names/$1" true
}

# stop_server WORKSPACE [SIGNAL]
stop_server() {
    local server
    server=$(server_of "$1") || return 0
    kill "-${2:-TERM}" "$server" || true
    eventually has_no_server "$1"
}

# log_of WORKSPACE JQ-FILTER
log_of() {
    plyfs log -W "$1" --json | jq --raw-output --compact-output "$2"
}
