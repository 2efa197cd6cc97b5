# shellcheck shell=bash
# A shell inside `plyfs run`, which takes turns with the scenario.

# begin_run COMMAND...: COMMAND ends with `plyfs run` and its options.
begin_run() {
    coproc RUN { "$@" --backend fuse -- bash 2>/tmp/home/run.log; }
    run_pid=$!
    exec {to_run}>&"${RUN[1]}" {from_run}<&"${RUN[0]}"
    same "$(inside echo ready)" ready
}

# inside LINE: prints what the line writes, errors included.
inside() {
    local line
    echo "{ $*; } 2>&1 </dev/null; echo; echo '=end='" >&"$to_run"
    while IFS= read -r line <&"$from_run" && [[ $line != =end= ]]; do
        printf '%s\n' "$line"
    done
}

gives() {
    [[ $(inside "$1") == "$2" ]]
}

end_run() {
    local status=0
    echo 'exit 0' >&"$to_run"
    wait "$run_pid" || status=$?
    ((status == 0)) || fail "the run gave $status: $(</tmp/home/run.log)"
}
