# shellcheck shell=bash disable=SC2016 # the image's shell and jq expand them
# `run --cache`, and how `prune` bounds the cache.

# shellcheck source=/dev/null
. /tmp/tests/harness/tiny.sh

# step [OPTION...]: prints `ran` or `hit`. That it ran is told by a writable volume, and not by plyfs.
step() {
    mkdir -p counter && : >counter/runs
    plyfs run --image "${IMAGE-tiny}" --commit next --cache -v ./counter:/counter "$@" -- \
        sh -c "echo ran >>/counter/runs; ${SCRIPT-: >/made}" 2>>/tmp/home/steps
    if [[ -s counter/runs ]]; then cat counter/runs; else echo hit; fi
}

id_of() {
    plyfs image inspect --json "$1" | jq --raw-output .id
}

test_a_hit_replays_the_output_and_says_so() { # as root userns user
    import_tiny
    local script='echo out; echo err >&2; cat /bin/cat; cat /proc/sys/kernel/random/uuid >/made'
    exits 0 plyfs run --image tiny --commit first --cache -- sh -c "$script" >one
    said err committed
    cmp one <(echo out && cat /bin/cat)
    exits 0 plyfs run --image tiny --commit second --cache -- sh -c "$script" >two
    same "$(</tmp/home/stderr)" $'err\n'"plyfs: cache hit: second is $(id_of first)"
    cmp one two
    same "$(id_of second)" "$(id_of first)"
    exits 0 plyfs run --json --image tiny --commit third --cache -- sh -c "$script" >/dev/null
    same "$(tail -n 1 /tmp/home/stderr | jq -c '[.cached, .image.name]')" '[true,"third"]'
    plyfs run --image tiny --commit third --cache -- sh -c "$script" | head -n 1
}

test_each_input_is_in_the_key() { # as root
    import_tiny
    differs() { same "$("$@") $("$@")" 'ran hit'; }
    differs step
    SCRIPT=': >/other' differs step
    differs step -e A=1
    differs step -e A=2
    A=3 differs step -e A
    A=4 differs step -e A
    differs step --user 0:5
    differs step -w /etc
    differs step --network none
    SOURCE_DATE_EPOCH=5 differs step
    (umask 077 && differs step)
    plyfs commit --image tiny --change 'LABEL a=b' labelled
    IMAGE=labelled differs step
    plyfs image tag tiny renamed
    same "$(IMAGE=renamed step) $(TERM=vt52 OTHER=1 step)" 'hit hit'

    local way edit
    for way in --lower=./in --volume=./in:/in:{ro,O}; do
        rm -rf in && cp -a base in
        for edit in : 'echo BASE >both' 'chmod +x both' 'mv both moved' 'mkdir empty' 'ln -s a link' 'ln -sf b link' \
            'chown 5 moved' 'setfattr -n user.a -v 1 dir/file' 'rm dir/file'; do
            (cd in && eval "$edit")
            differs step "$way"
        done
        cp -a in fresh && find fresh -exec touch --no-dereference {} +
        same "$(step "${way/.\/in/./fresh}")" hit
        rm -r fresh
    done
    differs step -v ./top/both:/file:ro
    echo TOP >top/both
    differs step -v ./top/both:/file:ro
}

test_a_step_reads_nothing_that_is_not_in_its_key() { # as user
    import_tiny
    same "$(echo input | TERM=vt52 plyfs run --image tiny --commit next --cache -- sh -c 'cat; echo "[$TERM]"')" '[]'
    exits 125 plyfs run --commit next --cache -- true && said 'needs --image'
    exits 125 plyfs run --image tiny --upper upper --commit next --cache -- id && said upper
    exits 2 plyfs run --image tiny --cache -- id && said --commit
}

test_a_failed_step_is_not_cached() { # as user
    import_tiny
    for _ in 1 2; do
        exits 3 plyfs run --image tiny --commit next --cache -v ./top:/top -- sh -c 'echo ran >>/top/runs; exit 3'
        exits 125 plyfs run --image tiny --commit next --cache -v ./top:/top -- sh -c 'echo ran >>/top/runs; : >/.wh.a'
    done
    same "$(wc -l <top/runs)" 4
    same "$(ls -A ~/.local/share/plyfs/steps)" ''
}

test_a_step_whose_input_changed_meanwhile_is_not_cached() { # as user
    import_tiny
    local script='echo edited >/rw/both; cat /ro/both >/copy'
    for _ in 1 2; do
        echo top >top/both
        exits 0 plyfs run --image tiny --commit next --cache -v ./top:/ro:ro -v ./top:/rw -- sh -c "$script"
        said 'changed while it ran' committed
    done
}

test_two_at_once_run_once() { # as user
    import_tiny
    mkfifo top/go
    start() {
        plyfs run --image tiny --commit "$1" --cache -v ./top:/top -- \
            sh -c 'echo ran >>/top/runs; cat /top/go' >"$1.out" 2>"$1.log" &
    }
    start killed
    local killed=$! first second
    eventually test -s top/runs
    start first && first=$!
    eventually grep -q waiting first.log
    start stopped
    eventually grep -q waiting stopped.log
    kill $!
    exits 143 wait $!
    # The one that waits takes over from one that dies.
    kill -KILL $killed
    has_run_twice() { [[ $(wc -l <top/runs) == 2 ]]; }
    eventually has_run_twice
    start second && second=$!
    eventually grep -q waiting second.log
    echo through >top/go
    wait $first && wait $second
    has_run_twice
    same "$(cat first.out second.out | xargs) $(id_of first)" "through through $(id_of second)"
}

test_prune_bounds_the_cache_least_used_first() { # as user
    import_tiny
    local name
    big() { SCRIPT="cat /counter/$1 >/$1" step; }
    prune() { plyfs image prune --json "$@" | jq -c '[.steps, .cached_steps]'; }
    mkdir counter
    for name in a b c; do
        head -c 1M /dev/urandom >counter/$name
        same "$(big $name)" ran
    done
    same "$(big a)" hit
    plyfs image remove next
    same "$(prune)" '[0,3]'
    same "$(prune --cache-size 2.5M)" '[1,2]'
    same "$(big c) $(big a) $(big b)" 'hit hit ran'
    touch --date '3 days ago' ~/.local/share/plyfs/steps/*
    same "$(big c)" hit
    same "$(prune --cache-age 1w) $(prune --cache-age 2d)" '[0,3] [2,1]'
    same "$(prune --cache-size 0)" '[1,0]'
    plyfs run --image next -- cat /c | cmp - counter/c
    same "$(find ~/.local/share/plyfs/layers -name '*.erofs' | wc -l)" 2
    exits 2 plyfs image prune --cache-age 7 && said 7d
}

test_a_damaged_or_newer_step() { # as user
    import_tiny
    step
    local file=(~/.local/share/plyfs/steps/*)
    truncate -s 150 "${file[0]}"
    same "$(step) $(step)" 'ran hit'
    sed -i '1s/"version":1/"version":2/' "${file[0]}"
    exits 1 plyfs image prune && said 'newer plyfs'
}
