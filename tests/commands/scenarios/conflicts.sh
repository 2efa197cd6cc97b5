# shellcheck shell=bash disable=SC2016 # inner shells expand them
# apply never overwrites later work, and never takes one folder for another.

LAYERS=(--lower real --upper up)

make_real() {
    rm -rf real up cache
    if [[ -e up.work ]]; then chmod -R u+rwx up.work && rm -r up.work; fi
    mkdir -p real/{doomed/inner,passed,chmodded}
    local name
    for name in edited replaced deleted mode removed quiet doomed/inner/file passed/file; do
        echo "$name" >"real/$name"
    done
}

CHANGES='for name in edited replaced deleted mode quiet passed/file; do echo view >>$name; done
    rm -r removed doomed; echo view >created; chmod 700 chmodded'

# in_view BACKEND SCRIPT
in_view() {
    exits 0 plyfs run --backend "$1" "${LAYERS[@]}" -- sh -ec "$2"
}

# File times come from a clock that ticks.
later() {
    sleep 0.02
    (cd real && sh -ec "$1")
}

# refused PATHS APPLY-ARGUMENTS...: exactly these are named, and both layers stay as they are.
refused() {
    local before
    before=$(tree_of real && plyfs diff "${@:2}")
    exits 1 plyfs apply "${@:2}"
    said 'applied nothing' --force
    same "$(sed -n 's/^  //p' /tmp/home/stderr | xargs)" "$1"
    same "$(tree_of real && plyfs diff "${@:2}")" "$before"
}

REAL_WORK='echo real >>edited; cp -p replaced new; mv new replaced; rm deleted; chmod 600 mode
    echo real >>removed; echo real >created; echo real >>doomed/inner/file; echo real >doomed/inner/new
    chmod 750 chmodded'
LOST='chmodded created deleted doomed/inner/file doomed/inner/new edited mode removed replaced'

test_each_kind_of_later_work_stops_it() { # as root user
    local backend
    for backend in fuse kernel; do
        make_real
        cp -a real expected
        (cd expected && sh -ec "$CHANGES")
        in_view $backend "$CHANGES"
        later "$REAL_WORK"
        refused "$LOST" "${LAYERS[@]}"
        plyfs apply --force "${LAYERS[@]}"
        same "$(tree_of real)" "$(tree_of expected)"
        rm -r expected
    done
}

test_a_live_mount_is_checked_too() { # as root userns user
    make_real
    plyfs mount "${LAYERS[@]}" merged
    (cd merged && sh -ec "$CHANGES")
    later "$REAL_WORK"
    refused "$LOST" merged
    plyfs refresh merged
    refused "$LOST" merged
    plyfs apply --force merged
    echo again >>merged/edited
    plyfs apply merged
    same "$(xargs <real/edited)" 'edited view again'
}

test_a_change_that_the_view_did_not_see_is_not_overwritten() { # as root user
    make_real
    plyfs mount "${LAYERS[@]}" merged
    local old
    old=$(<merged/edited)
    later 'echo real >>edited'
    echo "$old, and more" >merged/edited
    refused edited merged
}

test_other_work_is_no_conflict() { # as root user
    local backend
    for backend in fuse kernel; do
        make_real
        in_view $backend "$CHANGES"
        later 'mkdir ../cache; ln edited removed doomed/inner/file ../cache
            echo real >beside; echo real >passed/beside; echo real >chmodded/beside'
        plyfs apply "${LAYERS[@]}"
        same "$(cat real/{edited,beside,passed/beside,chmodded/beside} cache/edited | xargs)" \
            'edited view real real real edited'
    done
}

test_an_edit_before_the_next_run_is_its_base() { # as root user
    make_real
    in_view fuse 'echo view >>quiet; touch edited.tmp; rm edited.tmp'
    later 'echo real >>edited; echo real >edited.tmp'
    in_view fuse 'echo view | tee -a edited edited.tmp'
    plyfs apply "${LAYERS[@]}"
    same "$(cat real/edited{,.tmp} | xargs)" 'edited real view real view'
}

test_an_upper_of_the_kernel_is_judged_by_its_times() { # as root
    make_real
    mkdir up work
    mount -t overlay overlay -o lowerdir=real,upperdir=up,workdir=work merged
    (cd merged && sh -ec "$CHANGES")
    umount merged
    later "$REAL_WORK; ln quiet ../cache"
    exits 1 plyfs apply "${LAYERS[@]}"
    # shellcheck disable=SC2086 # one word each
    said $LOST
    [[ $(</tmp/home/stderr) != *quiet* ]]
    exits 1 plyfs apply --force --lower up --upper real
    said swapped
}

test_lost_or_damaged_records_leave_the_times() { # as user
    local harm
    for harm in 'truncate -s -20' 'truncate -s 0' rm; do
        make_real
        in_view fuse 'echo view | tee -a quiet edited'
        $harm up.work/bases
        later 'echo real >>edited'
        refused edited "${LAYERS[@]}"
    done
    echo 'plyfs bases 2 0' >up.work/bases
    exits 1 plyfs apply --force "${LAYERS[@]}"
    said 'version 2' 'newer plyfs'
}

test_wrong_folders_are_refused_even_by_force() { # as root user
    local backend before
    for backend in fuse kernel; do
        make_real
        cp -a real other
        in_view $backend 'rm quiet; touch new'
        before=$(tree_of real && tree_of other && ls)
        exits 1 plyfs apply --force --lower other --upper up
        said 'another folder' /tmp/case/real
        exits 1 plyfs apply --force --lower up --upper real
        said swapped
        same "$(tree_of real && tree_of other && ls)" "$before"

        mv real moved && mv other real
        exits 1 plyfs apply "${LAYERS[@]}"
        same "$(plyfs apply --lower moved --upper up)" $'A  new\nD  quiet'
        rm -r moved
    done
}

test_applies_take_turns() { # as root user
    local backend who
    for backend in fuse kernel; do
        mkdir "$backend"
        : >"$backend/log"
        for who in {1..6}; do
            exits 0 plyfs run --backend $backend --lower $backend --upper "$backend-$who" -- \
                sh -c "echo $who >>log; touch $who"
        done
        sleep 0.02
        # The locks of another apply. They all wait for it, and so start at once.
        exec 3<"$backend" 4</ && flock --shared 4 && flock 3
        for who in {1..6}; do
            (plyfs apply --lower $backend --upper "$backend-$who" &>/dev/null || true) 3<&- 4<&- &
        done
        sleep 0.5
        same "$(ls $backend)" log
        exec 3<&- 4<&-
        wait
        same "$(ls -A $backend)" "$(<$backend/log)"$'\nlog'
    done
}

# during OPTION REAL-WORK BEFORE AFTER: `run --apply`, with real work between two scripts of the view.
during() {
    rm -rf pipes && mkdir pipes && mkfifo pipes/{ready,go}
    (read -r <pipes/ready && later "$2" && sleep 0.3 && echo >pipes/go) &
    plyfs run "$1" --allow pipes --lower real --apply -- \
        sh -ec "$3; echo >../pipes/ready; read -r _ <../pipes/go; $4"
}

test_a_run_that_cannot_apply_keeps_both_parts() { # as root user
    local option kept
    for option in --backend=fuse --backend=kernel --memory=8M; do
        make_real
        echo old >beside
        exits 125 during $option 'echo real >>edited' \
            'old=$(cat edited); mv quiet ../left; mv mode moved; mkdir -m 0 shut' \
            'echo "$old" view >edited; echo view >>../beside'
        said 'applied nothing' $'\n  edited'
        kept=$(sed -n 's/.*kept in \([^;]*\);.*/\1/p' /tmp/home/stderr)
        said "kept in"
        [[ -f $kept/edited && ! -e left ]]
        same "$(plyfs diff --lower real --upper "$kept")" 'M  edited
R  mode -> moved
D  quiet
A  shut/
M  /tmp/case/beside
A  /tmp/case/left'
        refused edited --lower real --upper "$kept"
        plyfs apply --force --lower real --upper "$kept"
        same "$(cat real/edited beside left | xargs)" 'edited view old view quiet'
        rm left && rmdir real/shut
    done
}

test_a_run_may_build_on_an_edit_that_it_has_seen() { # as root user
    make_real
    exits 0 during --backend=fuse 'echo real >>edited' true 'echo view >>edited'
    same "$(xargs <real/edited)" 'edited real view'
}
