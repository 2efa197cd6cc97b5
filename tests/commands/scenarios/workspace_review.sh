# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# Reviewing changes, applying or discarding some of them, and merging.

# shellcheck source=tests/commands/harness/workspaces.sh
. /tmp/tests/harness/workspaces.sh
# shellcheck source=tests/commands/harness/session.sh
. /tmp/tests/harness/session.sh

CHANGE='sed -i s/^15$/fifteen/ src/main.c; rm -r docs; mkdir -p new/inner; echo new >new/inner/file
    echo other >new/other; rm -r src/deep; mkdir src/deep; echo again >src/deep/a; mv old renamed'

# in_each_target FUNCTION: calls it with a TARGET that holds CHANGE.
in_each_target() {
    for kind in workspace layers mount; do
        cd /tmp/case && rm -rf project up up.work && new_project
        case $kind in
        workspace) TARGET=(-W fix) ;;
        layers) TARGET=(--lower . --upper ../up) ;;
        mount) TARGET=(../merged) && plyfs mount --lower . --upper ../up ../merged ;;
        esac
        echo "on the $kind" >&2
        in_target -ec "$CHANGE"
        "$1"
    done
}

in_target() {
    if [[ $kind == mount ]]; then env -C ../merged bash "$@"; else exits 0 plyfs run "${TARGET[@]}" -- bash "$@"; fi
}

view() {
    in_target -c "$DESCRIBE"
}

apply_parts() {
    local before
    before=$(view)
    same "$(plyfs diff "${TARGET[@]}" -- docs/guide new/inner | xargs)" 'D docs/guide A new/ A new/inner/ A new/inner/file'
    same "$(plyfs apply --dry-run "${TARGET[@]}" -- src/deep/a)" 'M  src/deep/a'
    plyfs apply "${TARGET[@]}" -- docs/guide new/inner/ ./src/deep/a renamed >/dev/null
    same "$(echo docs/* new/* src/deep/* old renamed; cat src/deep/a)" $'docs/* new/inner src/deep/a src/deep/b old renamed\nagain'
    alike "$(view)" "$before"
    same "$(plyfs diff "${TARGET[@]}" | xargs)" 'D docs/ A new/other D old D src/deep/b M src/main.c'
    plyfs apply "${TARGET[@]}" >/dev/null
    alike "$(described .)" "$before"
}

test_a_partial_apply_leaves_the_view_as_it_is() { # as root user
    in_each_target apply_parts
}

discard_parts() {
    local before
    before=$(described .)
    view >/dev/null
    same "$(plyfs discard "${TARGET[@]}" -- docs/guide src/deep/b new/inner | xargs)" \
        'D docs/guide A new/ A new/inner/ A new/inner/file D src/deep/b'
    same "$(plyfs diff "${TARGET[@]}" | xargs)" 'A new/ A new/other R old -> renamed M src/deep/a M src/main.c'
    contains "$(view)" ./docs/guide ./src/deep/b
    plyfs discard "${TARGET[@]}" -- . >/dev/null
    alike "$(view)" "$before"
    alike "$(described .)" "$before"
}

test_discard_shows_the_real_files_again() { # as root user
    in_each_target discard_parts
}

count_lines() {
    rm -rf ../copy && cp -a . ../copy
    local tree counts='.files[] | "\(.added)\t\(.removed)\t\(if .from then .from + " => " else "" end)\(.path)"'
    tree=$(cd ../copy && git init --quiet && git add . && git write-tree)
    (cd ../copy && bash -ec "$CHANGE" && git add --all)
    same "$(plyfs diff --stat --json "${TARGET[@]}" | jq -r "$counts" | sort)" \
        "$(git -C ../copy diff --cached --numstat "$tree" | sort)"
    same "$(plyfs diff --stat "${TARGET[@]}" | tail -n 1)" "$(git -C ../copy diff --cached --shortstat "$tree")"
}

test_stat_counts_as_git_does() { # as user
    in_each_target count_lines
}

on_terminal() {
    TERM=xterm script --quiet --return --command "$*" /dev/null | tr -d '\r'
}

test_a_terminal_gets_colour_and_a_pager() { # as user
    new_project
    step fix 'printf "\e[2Jnew\n" >>old'
    export PAGER='sed s/^/paged:/'
    contains "$(on_terminal plyfs diff --patch -W fix)" $'paged:\e[32m+\\u{1b}[2Jnew\e[0m'
    contains "$(on_terminal plyfs diff --stat -W fix)" $'paged: old | 1 \e[32m+'
    same "$(NO_COLOR=1 PAGER='' on_terminal plyfs diff --stat -W fix | head -n 1)" ' old | 1 +'
    same "$(plyfs diff --stat -W fix | head -n 1)" ' old | 1 +'
}

test_paths_start_where_the_user_is() { # as user
    new_project
    step fix 'touch src/deep/new top ~/stray'
    ln -s project ../alias
    same "$(cd src && plyfs diff -W fix -- deep ../top | xargs)" 'A src/deep/new A top'
    same "$(cd / && plyfs diff -W fix -- src /tmp/case/alias/top ~ | xargs)" 'A src/deep/new A top A /tmp/home/stray'
    plyfs apply -W fix -- . >/dev/null
    same "$(plyfs diff -W fix)" 'A  /tmp/home/stray'
}

# answering ANSWERS COMMAND: types one line after each question.
answering() {
    local answer asked=0
    : >/tmp/home/screen
    for answer in $1; do
        eventually has_asked $((++asked))
        echo "$answer"
    done | PAGER='' script --quiet --return --command "$2" /dev/null >/tmp/home/screen
}

has_asked() {
    (($(grep -cE '(\?|\[m\]ore|\[y/N\]) ' /tmp/home/screen) >= $1))
}

test_ask_offers_each_way() { # as user
    new_project
    answering 'p d' 'plyfs run --ask -- sh -c "echo line >one"'
    contains "$(</tmp/home/screen)" 'A  one' +line '1 change discarded'
    answering 'what c n y k later' 'plyfs run --ask -- touch two three'
    same "$(echo t*) $(plyfs workspace list --quiet) $(plyfs diff -W later)" 'tool two later A  three'
    answering a 'plyfs run --ask -- touch four'
    same "$(echo f* o*) $(plyfs workspace list --quiet)" 'four old later'
    exits 125 setsid plyfs run --ask -- touch five
    said 'needs a terminal'

    answering n 'plyfs workspace remove later'
    contains "$(</tmp/home/screen)" '1 change that you have not applied'
    same "$(plyfs workspace list --quiet)" later
    answering y 'plyfs workspace remove later'
    same "$(find "$STORE" -mindepth 2)" ''
}

test_apply_merges_as_git_does() { # as root user
    new_project
    local way ways=('sed -i s/^3$/three/ src/main.c' 'sed 2d src/main.c >../t; rm src/main.c; cat ../t >src/main.c; rm ../t'
        'echo 31 >>src/main.c; chmod +x src/main.c') round=0
    for way in "${ways[@]}"; do
        cp src/main.c ../base.c
        step fix "$way"
        step fix 'cat src/main.c' >../expected.c
        sed -i "s/^2$((++round))$/by hand/" src/main.c
        same "$(plyfs diff --patch -W fix | grep -c '^[-+]by hand' || true)" 0
        git merge-file ../expected.c ../base.c src/main.c
        same "$(plyfs apply -W fix --json | jq -c .merged)" '["src/main.c"]'
        cmp src/main.c ../expected.c
        step fix 'cat src/main.c' | cmp - ../expected.c
    done
    test -x src/main.c
}

test_clashes_apply_nothing_and_are_named() { # as user
    new_project
    mkdir .git && seq 30 >.git/config && { seq 30 && printf '\0'; } >binary
    step fix 'sed -i s/^3$/ours/ src/main.c .git/config binary; echo ours >both; rm old; touch fine
        mkdir same; echo same >same/file'
    sed -i 's/^3$/theirs/' src/main.c
    sed -i 's/^20$/theirs/' .git/config binary
    echo theirs | tee both >>old
    mkdir same && echo same >same/file
    local before
    before=$(described .)
    same "$(exits 3 plyfs apply -W fix --json | jq -c .conflicts)" '[".git/config","binary","both","old","src/main.c"]'
    said '  src/main.c' --force
    exits 3 plyfs apply -W fix --dry-run
    alike "$(described .)" "$before"
    plyfs discard -W fix -- .git binary >/dev/null
    plyfs apply -W fix --force >/dev/null
    same "$(cat both; grep -h -e ours -e theirs src/main.c .git/config; echo old*)" $'ours\nours\ntheirs\nold*'
}

test_a_real_edit_between_commands_is_no_conflict() { # as user
    new_project
    step fix 'cat old tool' >/dev/null
    echo edited | tee -a old >>tool
    step fix 'rm old; echo replaced >tool'
    plyfs apply -W fix >/dev/null
    same "$(cat tool)" replaced
}

test_forks_merge_from_where_they_parted() { # as user
    new_project
    step fix 'seq 30 >new.txt; printf "\0one" >binary; sed -i s/^9$/shared/ src/main.c; mkdir deps; echo x >deps/x'
    plyfs workspace fork fix a
    plyfs workspace fork fix b
    step a 'sed -i s/^3$/a/ new.txt; printf "\0two" >binary; sed -i s/shared/better/ src/main.c'
    step b 'sed -i s/^20$/b/ new.txt src/main.c'
    plyfs apply -W a >/dev/null
    plyfs workspace remove a
    plyfs apply -W b >/dev/null
    same "$(grep -hv '^[0-9]' new.txt src/main.c | xargs) $(tr -d '\0' <binary)" 'a b better b two'
    plyfs apply -W fix >/dev/null
    same "$(grep -hv '^[0-9]' new.txt src/main.c | xargs) $(tr -d '\0' <binary)" 'a b better b two'
}

test_a_fork_keeps_shared_changes_that_nobody_applied() { # as user
    new_project
    step a 'sed -i s/^9$/shared/ src/main.c; touch other'
    plyfs workspace fork a b
    plyfs discard -W a -- src >/dev/null
    plyfs apply -W a >/dev/null
    sed -i 's/^20$/hand/' src/main.c
    plyfs apply -W b >/dev/null
    same "$(grep -v '^[0-9]' src/main.c | xargs)" 'shared hand'
}

test_an_undo_reaches_back_past_an_apply() { # as root user
    new_project
    local start first
    start=$(described .)
    step fix 'echo one >>old; touch made'
    first=$(view_of fix)
    step fix "$CHANGE"
    plyfs apply -W fix >/dev/null
    same "$(plyfs diff -W fix --step 1 | xargs)" 'A made M old'
    contains "$(plyfs diff -W fix --step 4)" 'D  docs/' 'M  src/main.c'
    exits 0 plyfs undo -W fix >/dev/null
    said 'real files stay'
    alike "$(view_of fix)" "$first"
    test -e renamed
    plyfs undo -W fix --to 0 >/dev/null 2>&1
    plyfs apply -W fix >/dev/null
    alike "$(described .)" "$start"
}

test_the_example_applies_the_attempt_that_passes() { # as user
    new_project
    exits 0 /tmp/examples/three-attempts.sh 'grep -q right answer' 'echo wrong >answer; touch junk' 'echo right >answer' false
    same "$(<answer) $(echo j*) $(plyfs workspace list)" 'right j* no workspaces'
    exits 1 /tmp/examples/three-attempts.sh false 'touch junk'
    test ! -e junk
}

test_an_undo_past_an_apply_spares_the_users_own_work() { # as user
    new_project
    step fix 'mkdir made; touch made/ours; sed -i s/^3$/three/ src/main.c'
    sed -i 's/^18$/by hand/' src/main.c
    plyfs apply -W fix >/dev/null 2>&1
    plyfs undo -W fix --to 1 >/dev/null 2>&1
    plyfs apply -W fix >/dev/null
    same "$(grep -v '^[0-9]' src/main.c | xargs)" 'three by hand'
    touch made/mine
    plyfs undo -W fix --to 0 >/dev/null 2>&1
    same "$(exits 3 plyfs apply -W fix --json | jq -c .conflicts)" '["made/mine"]'
    plyfs apply -W fix -- src >/dev/null 2>&1
    same "$(grep -v '^[0-9]' src/main.c | xargs)" 'by hand'
}

test_a_running_command_may_write_again_what_was_applied() { # as user
    new_project
    begin_run plyfs run -W fix
    for round in 1 2 3; do
        inside "echo $round >f; echo $round >t; mv t old"
        plyfs apply -W fix >/dev/null
        same "$(cat f old | xargs)" "$round $round"
    done
    end_run
}

test_folders_of_any_kind_are_applied() { # as user
    new_project
    ln -s src way
    step fix 'mkdir shut; touch shut/file; chmod 0 shut; rm way; mkdir way; touch way/in'
    exits 0 plyfs apply -W fix >/dev/null
    same "$(</tmp/home/stderr)$(stat -c '%a %F' shut way | xargs)" '0 directory 755 directory'
    same "$(log_of fix '.steps[1].action') $(plyfs diff -W fix)" 'apply '
}

test_what_was_only_touched_is_no_conflict() { # as user
    new_project
    printf '\0one' | tee ours >theirs
    git init --quiet && git add .
    step fix 'printf "\0two" >ours; touch theirs old; git status' >/dev/null
    touch ours && printf '\0three' >theirs && git add theirs
    plyfs apply -W fix >/dev/null
    same "$(cat ours theirs | tr -d '\0') $(git diff --name-only)" 'twothree ours'
}

test_a_fork_may_delete_what_its_sibling_applied() { # as user
    new_project
    step a 'mkdir -p made/inner; echo x >made/inner/x; seq 9 >list'
    plyfs workspace fork a b
    step a 'sed -i s/1/one/ list'
    step b 'rm -r made; sed -i s/9/nine/ list'
    plyfs apply -W a >/dev/null
    same "$(plyfs diff --patch -W b -- list | grep '^[-+][^-+]' | xargs)" '-9 +nine'
    touch made/inner/mine
    same "$(exits 3 plyfs apply -W b --json | jq -c .conflicts)" '["made/inner/mine"]'
    rm made/inner/mine
    plyfs apply -W b >/dev/null 2>&1
    test ! -e made
}
