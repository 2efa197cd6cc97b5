# shellcheck shell=bash
# What all subcommands have in common. They are read from the help, so a new one is tested too.

export PLYFS_STORE=/tmp/case/store
# A pipe that nobody reads.
exec 3> >(true)
wait $!

# subcommands [WORD...]: every command under this one, a line each.
subcommands() {
    local name
    for name in $(plyfs "$@" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z][a-z-]*\).*/\1/p'); do
        [[ $name == help ]] || { echo "$@" "$name" && subcommands "$@" "$name"; }
    done
}

# for_each FUNCTION: calls it with the words of each subcommand.
for_each() {
    local line lines words
    mapfile -t lines < <(subcommands)
    contains "${lines[*]}" mount "image prune"
    for line in "${lines[@]}"; do
        read -ra words <<<"$line"
        "$1" "${words[@]}"
    done
}

# The folder as each use expects it.
prepare() {
    rm -rf upper upper.work out
    mkdir upper && echo new >upper/new
    plyfs image import dir:base one >/dev/null
    is_mounted merged || plyfs mount --lower base merged
}

new_workspace() {
    plyfs workspace list --quiet | xargs -r plyfs workspace remove
    plyfs run -W one --lower base -- touch new 2>/dev/null
}

# use SUBCOMMAND...: sets `call` to a use that succeeds and reports JSON. It is empty for a server.
use() {
    local arguments
    case $* in
    mount) plyfs unmount merged && arguments='--lower base merged' ;;
    unmount | refresh | status) arguments=merged ;;
    diff | check) arguments='--lower base --upper upper' ;;
    apply) arguments='--dry-run --lower base --upper upper' ;;
    commit) arguments='--image one --upper upper two' ;;
    'image import') arguments='dir:top three' ;;
    'image export') arguments='one oci:out' ;;
    'image remove' | 'image inspect' | 'image history') arguments=one ;;
    'image tag') arguments='one two' ;;
    'image diff') arguments='one one' ;;
    'image list' | 'image prune' | doctor) arguments= ;;
    vm-disk) arguments='--image one --size 64M out' ;;
    manual) arguments=out ;;
    discard) arguments='--lower base --upper upper -- new' ;;
    log | undo) new_workspace && arguments='-W one' ;;
    'workspace list') arguments= ;;
    'workspace fork') new_workspace && arguments='one two' ;;
    'workspace remove') new_workspace && arguments=one ;;
    # run.sh, image_push.sh, snapshotter.sh and virtiofs_process.sh read their reports.
    image | 'image pull' | 'image push' | run | snapshotter | virtiofs | workspace) call=() && return ;;
    *) fail "add a use of '$*' here" ;;
    esac
    read -ra call <<<"plyfs $* --json $arguments"
}

on_terminal() {
    TERM=xterm script --quiet --return --command "$*" /dev/null
}

check_help() {
    contains "$(plyfs "$@" --help)" --json
    contains "$(plyfs "$@" -h | sed -n '/^Example/,$p')" "plyfs $*"
    exits 0 plyfs "$@" --help >&3
    same "$(</tmp/home/stderr)" ""
    same "$(plyfs help "$@")" "$(plyfs "$@" --help)"
    same "$(plyfs "$@" --help | grep -c $'\e' || true)" 0
    contains "$(on_terminal plyfs "$@" --help)" $'\e['
    same "$(NO_COLOR=1 on_terminal plyfs "$@" --help | grep -c $'\e' || true)" 0
    same "$(exits 2 plyfs "$@" --no-such-flag)" ""
    said --no-such-flag --help
}

test_every_help_has_an_example_and_respects_no_color() { # as user
    contains "$(plyfs --help)" Example "Exit status"
    for_each check_help
}

flags_of() {
    plyfs "$@" -h | grep -oP '^ +\K(-\w, )?--[a-z-]+( <\w+>)?'
}

test_a_flag_has_one_form_everywhere() { # as user
    for_each flags_of | sort -u >flags
    contains "$(<flags)" "--store <DIR>"
    # `virtiofs` spells its own as virtiofsd does.
    same "$(grep -oP -- '--[a-z-]+' flags | sort | uniq -d)" --cache
}

check_reports() {
    prepare && use "$@"
    ((${#call[@]})) || return 0
    exits 0 "${call[@]}" >report
    same "$*: $(jq --slurp length report) $(</tmp/home/stderr)" "$*: 1 "
    prepare && use "$@"
    exits 0 "${call[@]}" >&3
    same "$*: $(</tmp/home/stderr)" "$*: "
    prepare && use "$@"
    exits 1 "${call[@]}" >/dev/full
    said "cannot write to stdout"
}

test_every_report_is_json_and_survives_a_closed_pipe() { # as user
    for_each check_reports
}

test_progress_shows_only_on_a_terminal() { # as user
    head -c 8M /dev/urandom >base/large
    tar -C base -cf base.tar .
    contains "$(on_terminal plyfs image import base.tar one)" "layer 1"
    rm -rf store
    TERM=xterm exits 0 plyfs image import base.tar one
    same "$(</tmp/home/stderr)" ""
}

check_manual() {
    local IFS=-
    contains "$(<"share/man/man1/plyfs-$*.1")" EXAMPLES "EXIT STATUS"
    contains "$(<share/zsh/site-functions/_plyfs)" "(${*: -1})"
}

test_every_subcommand_has_a_man_page() { # as user
    plyfs manual share
    for_each check_manual
    exits 1 plyfs manual base/both
    said "cannot write" base/both
}

test_mount_helper_takes_any_source_and_fakes() { # as root
    ln -s /tmp/bin/plyfs mount.fuse.plyfs
    ./mount.fuse.plyfs image merged -f -o lowerdir=top:base
    same "$(type_of merged)" ""
    ./mount.fuse.plyfs image merged -s -n -v -o lowerdir=top:base
    same "$(findmnt --noheadings --output SOURCE merged) $(<merged/both)" "image top"
    plyfs umount merged
}

test_a_slip_names_the_way_out() { # as user
    exits 2 plyfs import base one && said "'image import'"
    exits 2 plyfs --json status && said "status --json"
    exits 2 plyfs -v && said "plyfs <COMMAND>"
    exits 1 plyfs commit merged && said "then the new image"
    exits 1 plyfs virtiofs --socket s --max-nodes 1M --lower missing && said missing
    exits 1 plyfs --help >/dev/full && said "cannot write to stdout"
}

test_an_archive_has_stdout_to_itself_and_ends_quietly() { # as user
    head -c 1M /dev/urandom >base/large
    plyfs image import dir:base one
    local form
    for form in oci-archive:/dev/stdout docker-archive:/dev/stdout:name; do
        same "$(exits 1 plyfs image export --json one "$form")" ""
        said --json
        exits 141 plyfs image export one "$form" | head -c 1 >/dev/null
        same "$(</tmp/home/stderr)" ""
    done
}
