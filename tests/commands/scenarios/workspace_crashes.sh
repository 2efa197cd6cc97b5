# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# A kill, a full disk or a power cut leaves a workspace and the real files as before or as after.

# shellcheck source=tests/commands/harness/workspaces.sh
. /tmp/tests/harness/workspaces.sh

# The server of each command has ended when the command has, so that faults reach it too.
export PLYFS_WORKSPACE_IDLE=0

begin() {
    cd /tmp/case && rm -rf project && new_project
    find . -exec touch -h -d @1000000 {} +
    plyfs workspace list --quiet | xargs -r plyfs workspace remove
    step fix 'echo one >>old; rm -r docs; mkdir new; echo new >new/file; touch -d @2000000 old new/file'
    step fix 'echo two >>tool; ln tool twin; touch -d @3000000 tool'
    eventually has_no_server fix
}

# Whoever opens a workspace first finishes what was interrupted.
state() {
    local name
    for name in $(plyfs workspace list --quiet); do
        echo "$name" && plyfs diff --patch -W "$name" 2>/dev/null
    done
    described .
}

# survives FAULT COMMAND...: gives the fault to one in STRIDE of the calls that change a file, in turn.
survives() {
    local before after now call status fault
    command -v plyfs-faults >/dev/null || fail 'this needs plyfs-faults; build the whole workspace first'
    begin && before=$(state)
    "${@:2}" >/dev/null 2>&1
    after=$(state)
    [[ $before != "$after" ]]
    for ((call = 1 + SEED % STRIDE; ; call += STRIDE)); do
        begin && status=0
        if [[ $1 == kill ]]; then fault=(kill-at "$call"); else fault=(fail-at "$call" "$1"); fi
        plyfs-faults "${fault[@]}" --under "${UNDER:-/tmp}" -- "${@:2}" >/tmp/home/said 2>&1 || status=$?
        grep -q 'made only' /tmp/home/said && break
        now=$(state)
        [[ $now == "$after" || $now == "$before" && $status != 0 ]] ||
            fail "${fault[*]} in '${*:2}' gave $status: $(</tmp/home/said) $(diff <(echo "$now") <(echo "$after"))"
    done
    ((call > 2 * STRIDE)) || fail "only $call calls"
}

STEP=(plyfs run -W fix -- sh -ec 'rm old; echo three >>twin; mkdir docs')

test_a_killed_step() { # as user
    # Not the command itself, whose step would be what it had done by then.
    UNDER=/tmp/home STRIDE=5 survives kill "${STEP[@]}"
}

test_a_killed_undo_fork_or_removal() { # as user
    STRIDE=2 survives kill plyfs undo -W fix
    STRIDE=2 survives kill plyfs workspace fork fix other
    STRIDE=7 survives kill plyfs workspace remove fix
}

test_a_killed_apply() { # as user
    STRIDE=11 survives kill plyfs apply -W fix -- old docs new
}

test_a_killed_discard() { # as user
    STRIDE=7 survives kill plyfs discard -W fix -- docs/guide old
}

test_a_full_disk_during_an_apply() { # as user
    STRIDE=13 survives ENOSPC plyfs apply -W fix
}

cut_power() {
    xfs_io -x -c shutdown /tmp/disk
    stop_server fix KILL
    eventually umount /tmp/disk
    mount -o loop /tmp/disk.img /tmp/disk
}

new_disk() {
    truncate -s "$1" /tmp/disk.img
    mkfs.ext4 -q /tmp/disk.img
    mount --mkdir -o loop /tmp/disk.img /tmp/disk
    STORE=/tmp/disk/store
    export PLYFS_WORKSPACES=$STORE
}

test_a_power_cut_loses_no_step() { # as root
    new_disk 64M
    export PLYFS_WORKSPACE_IDLE=60
    new_project
    local operation expected
    for operation in 'run -W fix -- cp -r src copy' 'run -W fix -- sh -c seq${IFS}200|xargs${IFS}touch' 'undo -W fix' \
        'workspace fork fix other' 'discard -W fix -- copy/deep' 'apply -W fix -- copy/main.c' 'workspace remove other'; do
        # shellcheck disable=SC2086
        exits 0 plyfs $operation >/dev/null
        expected=$(state)
        cut_power
        alike "$(state)" "$expected"
    done

    plyfs run -W fix --allow /run -- sh -c 'echo half >half; sync half; touch /run/written; exec sleep 100' 2>/dev/null &
    eventually test -e /run/written
    xfs_io -x -c shutdown /tmp/disk
    kill -KILL "$(server_of fix)" $!
    cut_power
    exits 0 plyfs log -W fix >/dev/null
    said 'was interrupted, and has been undone'
    alike "$(state)" "$expected"
    plyfs undo -W fix >/dev/null
    same "$(step fix 'cat half')" half
}

test_a_full_disk_loses_nothing() { # as root
    new_disk 16M
    new_project
    step fix 'head -c 6M /dev/urandom >large; touch small'
    step spare 'touch spare'
    eventually has_no_server fix
    head -c 16M /dev/zero >/tmp/disk/filler || true
    exits 1 plyfs apply -W fix
    said 'No space left'
    exits 1 plyfs workspace fork fix other
    said 'No space left'
    plyfs workspace remove spare
    rm /tmp/disk/filler
    same "$(plyfs workspace list --quiet) $(plyfs diff -W fix | xargs) $(echo l*)" 'fix A large A small link'
}

has_step() {
    [[ $(log_of fix '.steps[0].state') == killed ]]
}

test_a_killed_command_is_a_step() { # as user
    new_project
    mkfifo ../ready
    PLYFS_WORKSPACE_IDLE=60 plyfs run -W fix --allow ../ready -- sh -c 'touch made; echo >../ready; exec sleep 100' &
    read -r _ <../ready
    kill -KILL $!
    eventually has_step
    same "$(plyfs diff -W fix)" 'A  made'
}
