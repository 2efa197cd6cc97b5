# shellcheck shell=bash
# Random steps, undos, forks, discards, real edits and partial applies, with kills in between. Each
# state of each workspace has a plain copy of the tree, which gets the same from ordinary tools.
#
# The tree has areas. A workspace has no say in `hand`, which so always shows the real one. When
# someone else has changed one of the others for real, a workspace discards its own changes there.
# Only `links` has hard links, which a real file would lose at its next copy-up.

# shellcheck source=tests/commands/harness/workspaces.sh
. /tmp/tests/harness/workspaces.sh

AREAS=(one two three)
COPIES=/tmp/case/copies
# By workspace, its last step. By workspace and step, the `clock` up to which that state has followed
# others' changes. By workspace and area, when someone else last changed that.
declare -A last followed overtaken
clock=0

# pick VARIABLE CHOICE...: a subshell would not move the random numbers on.
pick() {
    local choices=("${@:2}")
    printf -v "$1" %s "${choices[RANDOM % ${#choices[@]}]}"
}

# pick_path VARIABLE AREA
pick_path() {
    local inner
    pick inner a b c d a/a a/b a/c b/a a/a/a a/b/c
    printf -v "$1" %s "$2/$inner"
}

# Sets `script`. Its commands may fail, in the copy as in the view.
make_script() {
    local count area from to edit
    script=
    for ((count = 2 + RANDOM % 6; count >= 0; count--)); do
        pick area "$@" && pick_path from "$area"
        [[ $area == links ]] || pick area "$@"
        [[ $area != links || $from == links/* ]] || area=${from%%/*}
        pick_path to "$area"
        ((++clock))
        pick edit "echo $clock >$from && touch -d @$clock $from" "echo $clock >>$from && touch -d @$clock $from" \
            "mkdir -p $from" "mkdir -p $from" "rm -rf $from" "mv -T $from $to" "rm -rf $from && mkdir $from" \
            "ln -sT nowhere/$clock $from && touch -h -d @$clock $from" "chmod 7$((RANDOM % 8))0 $from" \
            "setfattr -n user.k$((RANDOM % 2)) -v $clock $from"
        [[ $area != links ]] || pick edit "$edit" "ln -T $from $to"
        script+="{ $edit; } 2>/dev/null || true; "
    done
}

# mirror FROM TO PATH: makes PATH in one tree what it is in another.
mirror() {
    local parent way=
    if [[ -e $1/$3 || -L $1/$3 ]]; then
        for parent in $(dirname "$3" | tr / ' '); do
            way+=/$parent
            [[ -d $2$way ]] || { rm -f "$2$way" && mkdir "$2$way" && copy_attributes "$1$way" "$2$way"; }
        done
    fi
    rm -rf "${2:?}/$3" 2>/dev/null || true
    [[ ! -e $1/$3 && ! -L $1/$3 ]] || cp -aT "$1/$3" "$2/$3"
}

copy_attributes() {
    chmod --reference "$1" "$2"
    (cd "$1" && getfattr --dump .) | (cd "$2" && setfattr --restore=-)
}

others_change() {
    local other
    ((++clock))
    for other in "${!last[@]}"; do
        [[ $other == "$1" ]] || overtaken[$other/$2]=$clock
    done
}

# Files the copy `next` under the workspace's last step.
keep_next() {
    last[$name]=$(log_of "$name" '.steps | length')
    rm -rf "${COPIES:?}/$name/${last[$name]}"
    mv "$COPIES/next" "$COPIES/$name/${last[$name]}"
    followed[$name/${last[$name]}]=$1
}

begin_next() {
    rm -rf "$COPIES"/{next,real-next}
    cp -a "$COPIES/$name/${1:-${last[$name]}}" "$COPIES/next"
    mirror "$COPIES/real" "$COPIES/next" hand
    cp -a "$COPIES/real" "$COPIES/real-next"
}

catch_up() {
    local area
    begin_next
    for area in "${AREAS[@]}"; do
        ((${overtaken[$name/$area]:-0} > followed[$name/${last[$name]}])) || continue
        plyfs discard -W "$name" -- "$area" >/dev/null 2>/tmp/home/stderr || said 'nothing has changed'
        mirror "$COPIES/real" "$COPIES/next" "$area"
    done
    alike "$(view_of "$name")" "$(described "$COPIES/next")"
    keep_next "$clock"
}

# carry_out ARGUMENT...: returns whether plyfs did. Now and then its server is killed meanwhile.
carry_out() {
    local server delay=0.0$((RANDOM % 6))$((RANDOM % 10))
    echo "plyfs $*" >&2
    if ((RANDOM % 5 == 0)) && server=$(server_of "$name"); then
        plyfs "$@" >/dev/null 2>&1 &
        sleep "$delay" && kill -KILL "$server"
        wait $! || true
        [[ $(log_of "$name" ".steps[${last[$name]}:] | length > 0 and all(.state != \"interrupted\")") == true ]]
    else
        exits 0 plyfs "$@" >/dev/null
    fi
}

# Sets `path` to one that has a change, and fails if it finds none.
pick_changed() {
    local changed
    mapfile -t changed < <(plyfs diff --json -W "$name" -- "${AREAS[@]}" | jq -r '.changes[].path')
    ((${#changed[@]})) && pick path "${changed[@]}" || return
    pick path "$path" "$path" "$path/a" "${path%/*}"
    [[ $(plyfs diff -W "$name" -- "$path") ]]
}

take_turn() {
    local action script path area steps target
    pick action step step step step step step undo undo discard discard apply apply fork edit restart
    begin_next
    case $action in
    step)
        make_script "${AREAS[@]}" links links
        (cd "$COPIES/next" && bash -c "$script")
        ! carry_out run -W "$name" -- bash -c "$script" || keep_next "$clock"
        ;;
    undo)
        mapfile -t steps < <(ls "$COPIES/$name")
        pick target "${steps[@]}" && begin_next "$target"
        ! carry_out undo -W "$name" --to "$target" || keep_next "${followed[$name/$target]}"
        ;;
    discard)
        pick_changed || return 0
        mirror "$COPIES/real" "$COPIES/next" "$path"
        ! carry_out discard -W "$name" -- "$path" || keep_next "$clock"
        ;;
    apply)
        pick_changed || return 0
        mirror "$COPIES/next" "$COPIES/real-next" "$path"
        carry_out apply -W "$name" -- "$path" || return 0
        rm -r "$COPIES/real" && mv "$COPIES/real-next" "$COPIES/real"
        others_change "$name" "${path%%/*}" && keep_next "$clock"
        ;;
    fork)
        pick target left right
        [[ $target != "$name" ]] || return 0
        [[ ! ${last[$target]-} ]] || plyfs workspace remove "$target"
        plyfs workspace fork "$name" "$target"
        rm -rf "${COPIES:?}/$target" && cp -a "$COPIES/$name" "$COPIES/$target"
        last[$target]=${last[$name]}
        for path in "$COPIES/$name"/*; do followed[$target/${path##*/}]=${followed[$name/${path##*/}]}; done
        for area in "${AREAS[@]}"; do overtaken[$target/$area]=${overtaken[$name/$area]:-0}; done
        ;;
    edit)
        pick area hand "${AREAS[@]}" && make_script "$area"
        echo "by hand: $script" >&2
        bash -c "$script cd $COPIES/real; $script"
        others_change '' "$area"
        ;;
    restart) stop_server "$name" ;;
    esac
}

# follow_model SEED TURNS
follow_model() {
    local name=main turn area script
    RANDOM=$1
    echo "seed $1" >&2
    mkdir -p project/{hand,links} "$COPIES/main" && cd project || return
    for area in "${AREAS[@]}"; do
        mkdir -p "$area"/a/{a,b} && echo real | tee "$area"/{c,a/a/a,a/b/c} >/dev/null
    done
    cp -a . "$COPIES/real" && cp -a . "$COPIES/main/0"
    step main true
    last[main]=0 followed[main/0]=0
    for ((turn = 0; turn < $2; turn++)); do
        pick name "${!last[@]}"
        catch_up
        take_turn
        alike "$(described .)" "$(described "$COPIES/real")"
    done
    for name in "${!last[@]}"; do catch_up; done
}

test_plain_copies_show_the_same() { # as user
    follow_model "$SEED" 60
}
