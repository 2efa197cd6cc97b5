# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# Named workspaces: steps, the shared view, undo and forks.

# shellcheck source=tests/commands/harness/workspaces.sh
. /tmp/tests/harness/workspaces.sh
# shellcheck source=tests/commands/harness/session.sh
. /tmp/tests/harness/session.sh

test_changes_outlive_the_command_and_its_server() { # as root userns user
    new_project
    local before
    before=$(described .)
    step fix 'echo new >added; rm old; echo more >>src/main.c; echo held >~/stray'
    said 'A  added' 'A  /tmp/home/stray' '4 changes kept in the workspace fix, as step 1'
    stop_server fix
    cd /
    same "$(step fix 'cat added ~/stray; test ! -e old; echo "$PLYFS_WORKSPACE $PWD"')" $'new\nheld\nfix /tmp/case/project'
    same "$(plyfs diff -W fix)" $'A  added\nD  old\nM  src/main.c\nA  /tmp/home/stray'
    same "$(PLYFS_WORKSPACE=fix plyfs diff -- src)" 'M  src/main.c'
    alike "$(described /tmp/case/project)" "$before"
    test ! -e ~/stray
    same "$(stat -c %a "$STORE")" 700
    same "$(plyfs workspace list --json | jq -c '.workspaces[] | [.name, .folder, .steps, .bytes > 0]')" \
        '["fix","/tmp/case/project",2,true]'
}

test_each_command_is_a_step() { # as user
    new_project
    step fix 'mv old new'
    exits 7 plyfs run -W fix -- sh -c 'echo edited >>new; exit 7'
    exits 143 plyfs run -W fix -- sh -c 'kill $$'
    same "$(echo 'touch typed' | SHELL=/bin/sh plyfs run --json -W fix 2>&1 | jq -c '[.step, .workspace]')" '[4,"fix"]'
    same "$(log_of fix '[.steps[] | [.step, .exit_status, .signal, .changes.modified]]')" \
        '[[1,0,null,0],[2,7,null,1],[3,null,15,0],[4,0,null,0]]'
    contains "$(plyfs log -W fix)" "sh -c 'echo edited >>new; exit 7'  (exit 7)" 'R  old -> new'
    same "$(plyfs diff -W fix --step 1)" 'R  old -> new'
    same "$(plyfs diff -W fix --step 2 --patch | tail -n 2)" $' this is old\n+edited'
    same "$(plyfs diff -W fix --step 3)" ''
    same "$(plyfs diff -W fix)" $'R  old -> new\nM  new\nA  typed'
}

EDITS=(
    'echo one >f; ln f g; mkdir -p made/deep; ln f made/deep/h; setfattr -n user.k -v 1 f; chmod 700 src'
    'echo two >>g; mv src/deep docs/moved; setfattr -n user.k -v 2 made; rm link'
    'rm f; chmod 000 tool; chmod 300 docs/moved; mv made other; ln -s g link; mkfifo pipe'
    'chmod 755 tool docs/moved; echo three >>other/deep/h; rm -r src; mkdir src; echo fresh >src/main.c'
    'rm -r docs; echo file >docs; rm old; mkdir old; setfattr -x user.k g'
)

test_undo_restores_each_state_exactly() { # as root user
    new_project
    local edit states=() numbers=() at
    for edit in true "${EDITS[@]}"; do
        step fix "$edit"
        states+=("$(view_of fix)") numbers+=("$(log_of fix '.steps | length')")
    done
    for at in 4 1 5 0 3 2 5; do
        plyfs undo -W fix --to "${numbers[at]}" >/dev/null
        alike "$(view_of fix)" "${states[at]}"
        ((at % 2)) || stop_server fix
    done
    plyfs undo -W fix --to "${numbers[2]}" >/dev/null
    same "$(step fix 'echo again >>f; tail -qn 1 g made/deep/h; stat -c %h g')" $'again\nagain\n3'
}

test_steps_do_what_they_do_to_plain_files() { # as root user
    new_project
    cp -a . ../plain
    local edit dated='find . ! -type d -exec touch -h -d @1000000 {} + 2>/dev/null || true'
    for edit in "${EDITS[@]}"; do
        step fix "$edit; $dated"
        (cd ../plain && bash -ec "$edit; $dated")
        [[ $edit == *'chmod 300'* ]] || alike "$(view_of fix)" "$(described ../plain)"
    done
    plyfs apply -W fix >/dev/null
    alike "$(described .)" "$(described ../plain)"
}

test_an_undo_can_be_undone() { # as user
    new_project
    exits 0 plyfs run -W fix -- true
    exits 1 plyfs undo -W fix
    said 'nothing to undo'
    step fix 'echo one >f'
    step fix 'echo two >f'
    same "$(step fix 'cat f')" two
    contains "$(plyfs undo -W fix)" 'back at step 2'
    same "$(step fix 'cat f')" one
    same "$(plyfs diff -W fix --step 5 --patch | tail -n 2)" $'-two\n+one'
    plyfs undo -W fix >/dev/null
    same "$(step fix 'cat f')" two
}

test_commands_share_one_live_view() { # as root user
    new_project
    begin_run plyfs run -W fix
    inside 'echo first >from-shell; test ! -e from-agent'
    same "$(step fix 'cat from-shell; echo second >from-agent')" first
    same "$(inside cat from-agent)" second
    same "$(log_of fix '[.steps[] | .state]')" '["running","exited"]'
    same "$(plyfs diff -W fix --step 2)" 'A  from-agent'
    # A file stays writable when the step that made it ends, and that step stays as it was.
    inside 'exec 7>log; echo a >&7'
    step fix true
    inside 'echo b >&7'
    same "$(step fix 'cat log')" $'a\nb'
    same "$(plyfs diff -W fix --step 3 --patch | tail -n 1)" +a
    exits 1 plyfs workspace remove fix
    said 'still running'
    end_run
}

test_a_writer_never_notices_a_step() { # as user
    new_project
    plyfs run -W fix -- python3 -c 'if True:
        import os, sqlite3
        db = sqlite3.connect("src/deep/db", isolation_level=None)
        db.executescript("pragma journal_mode = wal; create table t (x)")
        count = 0
        while not os.path.exists("stop"):
            db.execute("insert into t values (1)")
            count += 1
        assert db.execute("select count(*) from t").fetchone() == (count,)
        assert db.execute("pragma integrity_check").fetchone() == ("ok",)' 2>/tmp/home/writer &
    for _ in {1..30}; do step fix true; done
    step fix 'touch stop'
    wait $! || fail "$(</tmp/home/writer)"
}

test_open_files_keep_what_an_undo_takes_away() { # as user
    new_project
    begin_run plyfs run -W fix
    inside 'echo kept >kept; exec 6>>kept'
    step fix 'echo new >old; mkdir made; echo inner >made/file'
    inside 'exec 7<old 8<>made/file; ls; cat old'
    plyfs undo -W fix >/dev/null
    same "$(inside 'cat old - <&7; cat <&8; echo lost >&8; test ! -e made && echo gone')" $'this is old\nnew\ninner\ngone'
    inside 'echo more >&6'
    same "$(step fix 'cat kept')" $'kept\nmore'
    plyfs undo -W fix --to 2 >/dev/null
    same "$(inside cat made/file)" inner
    end_run
}

test_each_command_sees_real_edits_at_once() { # as user
    new_project
    step fix 'echo ours >src/deep/a; cat src/deep/b; ls src/deep; test ! -e src/deep/0' >/dev/null
    for round in {0..19}; do
        echo "$round" | tee src/deep/{a,b,"$round"} >/dev/null
        same "$(step fix "cat src/deep/{a,b,$round}; test ! -e src/deep/$((round + 1))" | xargs)" "ours $round $round"
    done
    rm -r docs
    step fix 'test ! -e docs'
}

test_a_command_can_look_but_not_apply() { # as root user
    new_project
    step fix 'touch one'
    same "$(step fix 'touch two; plyfs diff; plyfs log --json | jq ".steps | length"')" $'A  one\nA  two\n1'
    local attempt
    for attempt in apply undo 'discard -- one' 'workspace remove fix' 'workspace fork fix new' 'run -W fix true'; do
        step fix "! plyfs $attempt"
        said 'from outside'
    done
    step fix "test ! -e $STORE"
    exits 0 plyfs run -W fix --allow ~ -- sh -c "test -z \"\$(ls $STORE)\""
    test ! -e one
}

test_forks_are_independent_and_outlive_their_origin() { # as user
    new_project
    step fix 'head -c 4M /dev/urandom >large; echo shared >f'
    local shared
    shared=$(du -sk "$STORE" | cut -f1)
    plyfs workspace fork fix other
    (($(du -sk "$STORE" | cut -f1) < shared + 100))
    step fix 'echo fix >>f; head -c 4M /dev/urandom >own'
    step other 'echo other >>f'
    plyfs workspace remove fix
    (($(du -sk "$STORE" | cut -f1) < shared + 200))
    same "$(step other 'cat f; stat -c %s large; test ! -e own' | xargs)" 'shared other 4194304'
    plyfs undo -W other --to 0 >/dev/null
    same "$(plyfs diff -W other)" ''
    plyfs workspace remove other
    same "$(find "$STORE" -mindepth 2)" ''
}

test_many_steps_need_few_layers() { # as user
    new_project
    step fix 'echo 0 >count; ln count twin; rm -r docs; mv old new'
    for number in {2..100}; do
        step fix "echo $number >>count; touch src/$number; rm -f src/$((number - 2))"
    done
    (($(tail -n 1 "$STORE/names/fix/journal" | jq '.layers | length') <= 12))
    (($(find "/proc/$(server_of fix)/fd" -lname "$STORE/layers/*/upper" | wc -l) < 90))
    same "$(plyfs diff -W fix | xargs)" 'A count D docs/ R old -> new A src/100 A src/99 A twin'
    same "$(plyfs diff -W fix --step 50 | xargs)" 'M count D src/48 A src/50 M twin'
    plyfs undo -W fix --to 30 >/dev/null
    same "$(step fix 'echo end >>count; tail -n 2 twin; ls src' | xargs)" '30 end 29 30 deep main.c'
}

test_the_kernel_reads_the_layers() { # as root
    new_project
    local edit lowers
    for edit in "${EDITS[@]}"; do step fix "$edit"; done
    lowers=$(tail -n 1 "$STORE/names/fix/journal" | jq -r --arg store "$STORE" --arg folder "$PWD" \
        '[.layers[] | "\($store)/layers/\(.name)/upper\($folder)"] | join(":")')
    mount -t overlay overlay -o "ro,userxattr,lowerdir=$lowers:$PWD" ../merged
    alike "$(described ../merged)" "$(view_of fix)"
}

test_the_server_leaves_when_idle() { # as user
    new_project
    PLYFS_WORKSPACE_IDLE=1 step fix 'sleep 1.5; touch made'
    eventually has_no_server fix
    # Each finds a server that is just leaving, or starts its own.
    local writers=()
    for name in {1..4}; do
        for round in {1..5}; do
            PLYFS_WORKSPACE_IDLE=0 plyfs run -W race -- touch "$name.$round" 2>/dev/null
        done &
        writers+=($!)
    done
    for writer in "${writers[@]}"; do wait "$writer"; done
    same "$(plyfs diff -W race | wc -l)" 20
}

test_bad_input_gets_a_way_out() { # as user
    new_project
    step fix 'touch made'
    local name
    for name in '' ../up a/b .hidden $'\e[2J' "$(printf 'x%.0s' {1..65})"; do
        exits 125 plyfs run -W "$name" -- true
        said 'cannot name a workspace'
    done
    exits 1 plyfs diff -W absent
    said 'no workspace "absent"' 'plyfs workspace list'
    exits 1 plyfs undo -W fix --to 9
    said 'no step 9' 'plyfs log -W fix'
    exits 1 plyfs diff -W fix --step 0
    exits 1 plyfs workspace fork fix fix
    said 'already a workspace'
    exits 1 plyfs workspace remove fix absent
    exits 1 plyfs discard -W fix -- mad
    said 'nothing has changed at "mad"'
    exits 1 plyfs apply -W fix made
    said 'put paths after `--`'
    exits 1 plyfs apply -W fix --
    said 'no path follows'
    exits 1 plyfs apply fix
    said 'write -W fix'
    exits 125 plyfs run -W fix --upper up -- true
    said 'leave out --upper'
    exits 125 plyfs run -W fix --lower .. -- true
    said 'lies over "/tmp/case/project"'

    cd .. && mv project moved
    exits 125 plyfs run -W fix -- true
    said 'moved or deleted' 'move it back'
    exits 1 plyfs apply -W fix
    mkdir project
    exits 1 plyfs apply -W fix
    said 'no longer the folder'
    rmdir project && mv moved project
    same "$(plyfs diff -W fix)" 'A  made'

    stop_server fix
    sed -i '1s/"version":1/"version":2/' "$STORE/names/fix/journal"
    exits 1 plyfs log -W fix
    said 'version 2' 'newer plyfs'
    PLYFS_WORKSPACES=$PWD/project exits 125 plyfs run -W new -- true
    said 'holds other files'
}

test_odd_words_and_long_paths_work() { # as user
    new_project
    PLYFS_WORKSPACES=/tmp/home/$(printf 'x%.0s' {1..120})
    export PLYFS_WORKSPACES
    mkdir $'\xff \e[2J' && cd $'\xff \e[2J' || return
    exits 0 plyfs run -W größe -- touch $'\xfe\e[2J'
    same "$(plyfs log -W größe | grep -c $'\e' || true)$(plyfs workspace list | grep -c $'\e' || true)" 00
    plyfs apply -W größe -- $'\xfe\e[2J' >/dev/null
    test -e $'\xfe\e[2J'
}

test_without_namespaces() { # as root
    new_project
    chown -R "$PLAIN_UID:$PLAIN_UID" . ~
    # The kernel refuses user namespaces to a process that has changed its root.
    mount --rbind --mkdir / /run/root
    confined() {
        chroot /run/root env --chdir "$PWD" setpriv --reuid "$PLAIN_UID" --regid "$PLAIN_UID" --clear-groups plyfs "$@"
    }
    exits 0 confined run -W fix -- sh -ec 'echo one >f; ! touch /tmp/case/project/real'
    same "$(exits 0 confined run -W fix -- sh -ec 'echo two >f; plyfs diff')" 'A  f'
    confined undo -W fix >/dev/null
    same "$(exits 0 confined run -W fix -- cat f)" one
    confined workspace remove fix
    same "$(find "$STORE" -mindepth 2) $(echo *)" ' docs link old src tool'
}

test_completion_knows_the_names() { # as user
    new_project
    step fix true
    plyfs workspace fork fix first
    plyfs manual ../share >/dev/null
    same "$(bash -c '. ../share/bash-completion/completions/plyfs; COMP_WORDS=(plyfs diff -W fi) COMP_CWORD=3
        _plyfs_with_workspaces plyfs fi -W; echo "${COMPREPLY[@]}"')" 'first fix'
    same "$(fish -c 'source ../share/fish/vendor_completions.d/plyfs.fish; complete -C "plyfs undo -W fi"' | cut -f1 | xargs)" \
        'first fix'
    contains "$(grep -- "^'-W+" ../share/zsh/site-functions/_plyfs)" 'workspace list --quiet'
    zsh -n ../share/zsh/site-functions/_plyfs
}
