# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# plyfs run.

test_lists_and_discards_changes() { # as root userns user
    local backend before
    cd base || return
    touch mode
    before=$(tree_of .)
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" -- sh -c \
            'rm dir/file; echo new >>"$PWD/both"; chmod 600 mode; touch added; cat both; id -u' >../out
        same "$(<../out)" $'base\nnew\n'"$(id -u)"
        same "$(</tmp/home/stderr)" "A  added
M  both
D  dir/file
m  mode
plyfs: 4 changes discarded"
        same "$(tree_of .)" "$before"
        same "$(find /tmp /var/tmp /dev/shm -maxdepth 1 -name 'plyfs-*')" ""
    done
}

test_keeps_changes_in_an_upper() { # as root user
    exits 0 plyfs run --json --lower top --lower base --upper upper -- cp dir/file copy
    same "$(jq -c . /tmp/home/stderr)" \
        "{\"changes\":[{\"is_dir\":false,\"kind\":\"added\",\"path\":\"copy\"}],\"outside\":[],\"upper\":\"$PWD/upper\"}"
    same "$(plyfs run --lower top --lower base --upper upper cat copy)" deep
    test ! -e top/copy
}

test_a_volatile_upper_has_one_marker() { # as user
    plyfs run --lower base --upper upper -o volatile -- touch new ../beside
    exits 125 plyfs run --lower base --upper upper -- true
    rm -r upper.work/work/incompat/volatile
    plyfs run --lower base --upper upper -- test -e new -a -e ../beside
}

test_view_is_private() { # as root user
    mkfifo ready go
    plyfs run --lower base --allow ready --allow go -- sh -c 'rm both; echo >../ready; read -r _ <../go' &
    read -r _ <ready
    same "$(type_of base)$(<base/both)" base
    echo >go
    wait $!
}

test_view_does_not_leak_through_a_shared_mount() { # as root
    mount --make-rshared /
    read -r _ < <(plyfs run --lower base -- sh -c 'echo; exec sleep 100')
    same "$(findmnt -t fuse.plyfs)" ""
}

test_command_inherits_what_the_caller_had() { # as root user
    local look='umask; ulimit -Sn; trap; grep -E "^(SigBlk|NoNewPrivs)" /proc/self/status
        ls /proc/self/fd; stat -c %a .'
    cd base || return
    chmod 750 .
    umask 027
    ulimit -Sn 333
    trap '' HUP
    exec 7</dev/null
    same "$(plyfs run -- bash -c "$look")" "$(bash -c "$look")"
    same "$(echo input | plyfs run cat)" input
    [[ $IDENTITY == root ]] || same "$(plyfs run -- grep CapPrm /proc/self/status)" $'CapPrm:\t0000000000000000'
}

test_exit_status() { # as user
    cd base || return
    exits 42 plyfs run -- sh -c 'exit 42'
    exits 127 plyfs run -- no-such-program
    said no-such-program
    exits 126 plyfs run -- ./both
    exits 125 plyfs run --lower absent -- true
    said absent
    same "$(perl -e 'system qw(plyfs run -- sh -c), q(kill -SEGV $$); print $?')" 11
}

test_signals_reach_the_command() { # as root user
    local signal
    mkfifo ready
    for signal in TERM HUP USR1; do
        plyfs run --lower base --allow ready -- sh -c "trap 'touch caught; exit 7' $signal; echo >../ready
            while :; do sleep 0.05; done" 2>summary &
        read -r _ <ready
        kill -"$signal" $!
        exits 7 wait $!
        contains "$(<summary)" "A  caught"
    done
}

test_terminal_and_ctrl_c() { # as user
    cat >count.pl <<'END'
-t STDIN && -t STDOUT or die "no terminal";
$SIG{INT} = sub { $count++ };
open my $ready, ">", "../ready"; close $ready;
select undef, undef, undef, 0.05 until $count;
select undef, undef, undef, 0.5;
print "interrupts: $count\n";
END
    contains "$({ eventually test -e ready && printf '\003' && sleep 1; } |
        script --quiet --return --command 'exec plyfs run --lower base --allow . perl ../count.pl' /dev/null)" \
        "interrupts: 1" "no changes"
}

test_a_shell_hands_the_terminal_back() { # as user
    local shell
    for shell in sh bash; do
        echo "plyfs run --lower base -- $shell; echo status \$?; stty sane && echo usable" >outer
        contains "$({ printf 'sleep 0 | cat; exit 3\n' && eventually grep -qs usable typed; } |
            script --flush -qec 'sh outer' typed)" 'status 3' usable
        rm typed
    done
}

test_odd_names_stay_inert() { # as user
    exits 0 plyfs run --lower base -- touch $'a\e[2Jb\nc\xff'
    said 'a\u{1b}[2Jb\nc\xff'
}

test_read_only_folders_are_cleaned_up() { # as user
    exits 0 plyfs run --lower base -- sh -c 'mkdir -p a/b; touch a/b/c; chmod 0 a/b a'
    said a/
    same "$(find /tmp -maxdepth 1 -name 'plyfs-*')" ""
}

test_falls_back_to_the_kernel() { # as root
    chmod 600 /dev/fuse
    chown -R "$PLAIN_UID:$PLAIN_UID" base
    exits 0 as_user plyfs run --lower base -- rm both
    said "using the kernel backend" /dev/fuse "D  both"
}

test_in_the_temporary_folder() { # as root user
    cd /tmp || return
    exits 0 plyfs run -- sh -c 'touch new; ls -d plyfs-* 2>/dev/null; cat case/top/both' >/tmp/case/out
    same "$(</tmp/case/out)" top
    said "A  new"
    test ! -e new
}

test_in_the_root_folder() { # as root
    cd /
    exits 0 plyfs run -- sh -c 'touch /plyfs-test && cat /proc/self/status >/dev/null'
    said "A  plyfs-test"
    test ! -e /plyfs-test
    same "$(as_user plyfs run -- id -u)" "$PLAIN_UID"
}

test_where_no_temporary_folder_can_hold_an_upper() { # as root
    # As in a container, whose folders are themselves on overlayfs.
    mkdir lower upper work ram
    mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work /var/tmp
    mount -t ramfs ramfs ram
    mount -t ramfs ramfs /dev/shm
    TMPDIR=$PWD/ram exits 0 plyfs run --lower /tmp -- rm top/both
    said "D  case/top/both"
    same "$(find ram /var/tmp /dev/shm -mindepth 1)" ""
}
