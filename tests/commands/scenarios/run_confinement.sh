# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# A command under run has no detour to the real files: no service, terminal or lasting process.

# listen NAME: a server of this test's own. A name that starts with @ is abstract.
listen() {
    local line
    read -r line < <(perl -MIO::Socket::UNIX -e '
        ($name = shift) =~ s/^@/\0/;
        $server = IO::Socket::UNIX->new(Local => $name, Listen => 9) or die $!;
        $| = 1; print "ready\n"; close STDOUT;
        while ($client = $server->accept) { print $client "answer\n"; close $client }' "$1")
    same "$line" ready
}

ASK='($name = shift) =~ s/^@/\0/; $server = IO::Socket::UNIX->new(Peer => $name);
    print $server ? scalar <$server> : "refused\n"'

# ask NAME RUN...: what a client under that run hears from the server.
ask() {
    "${@:2}" -- perl -MIO::Socket::UNIX -e "$ASK" "$1"
}

# The kernel refuses user namespaces to a process that has changed its root.
without_namespaces() {
    mountpoint --quiet /run/root || mount --rbind --mkdir / /run/root
    chroot /run/root env --chdir "$PWD" setpriv --reuid "$PLAIN_UID" --regid "$PLAIN_UID" --clear-groups "$@"
}

give_to_user() {
    chown -R "$PLAIN_UID:$PLAIN_UID" . ~
}

nothing_is_left() {
    [[ ! $(find /tmp -maxdepth 1 -name 'plyfs-run-*') ]]
}

nobody_sleeps() {
    ! pgrep --full --exact 'sleep 101' >/dev/null
}

test_sockets_are_out_of_reach_unless_allowed() { # as root userns user
    local backend name run
    for name in /tmp/beside ~/home "$PWD/base/inside" /dev/shm/shared @abstract ~/agent; do
        listen "$name"
    done
    for backend in fuse kernel; do
        run=(plyfs run --backend "$backend" --lower base)
        for name in /tmp/beside ~/home inside /dev/shm/shared @abstract; do
            same "$(ask "$name" "${run[@]}")" refused
        done
        same "$(ask ~/home "${run[@]}" --allow ~/home)" answer
        same "$(SSH_AUTH_SOCK=~/agent ask ~/agent "${run[@]}")" answer
    done
}

test_names_are_still_looked_up() { # as root
    local backend resolver=/run/systemd/resolve/io.systemd.Resolve
    mkdir -p /run/systemd/{resolve,userdb}
    umask 0
    listen "$resolver" && listen /run/systemd/userdb/io.systemd.Multiplexer && listen /run/systemd/private
    give_to_user
    for backend in fuse kernel; do
        set -- as_user plyfs run --backend "$backend" --lower base
        same "$(ask "$resolver" "$@") $(ask /run/systemd/userdb/io.systemd.Multiplexer "$@")" 'answer answer'
        same "$(ask /run/systemd/private "$@") $(ask "$resolver" "$@" --network none)" 'refused refused'
    done
}

test_network_none_leaves_a_loopback() { # as root
    local backend become connect='print IO::Socket::INET->new("127.0.0.1:7001") ? "yes" : "no"'
    local listen='$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:7001", Listen => 9) or die $!'
    perl -MIO::Socket::INET -e "$listen; sleep" &
    eventually perl -MIO::Socket::INET -e 'exit !IO::Socket::INET->new("127.0.0.1:7001")'
    give_to_user
    for become in env as_user; do
        for backend in fuse kernel; do
            set -- "$become" plyfs run --backend "$backend" --lower base
            same "$("$@" -- perl -MIO::Socket::INET -e "$connect")" yes
            same "$("$@" --network none -- perl -MIO::Socket::INET -e "$connect; $listen; $connect")" noyes
        done
    done
}

test_no_keys_reach_the_callers_terminal() { # as root user
    # The error tells the filter from a kernel that has the call turned off.
    contains "$(script -qec "plyfs run --lower base -- perl -e 'ioctl STDIN, 0x5412, \$key = q(x); print \$!'" /dev/null)" \
        'Operation not permitted'
}

test_no_process_leads_to_the_real_files() { # as root userns user
    local backend
    for backend in fuse kernel; do
        plyfs run --backend "$backend" --lower base -- sh -c '
            for root in /proc/[0-9]*/root; do echo new >"$root$PWD/both"; done; ! ls -lL /proc/1/fd/0'
        same "$(<base/both)" base
    done
}

test_processes_end_with_the_command() { # as root user
    local backend
    for backend in fuse kernel; do
        exits 0 plyfs run --backend "$backend" --lower base -- sh -c '
            (sleep 0.2; touch finished) & setsid sh -c "trap \"\" TERM; sleep 101" &'
        said 'left processes running' 'A  finished'
        nobody_sleeps
    done
}

test_a_killed_run_takes_its_processes_along_and_is_cleared() { # as root user
    local backend
    for backend in fuse kernel; do
        coproc { exec plyfs run --backend "$backend" --lower base -- sh -c '
            mkdir -p a/b; chmod 0 a; setsid sleep 101 & echo; wait'; }
        read -r _ <&"${COPROC[0]}"
        # Not while it lives, and not through another run's view.
        exits 0 plyfs run --lower top -- plyfs run --lower ../top -- true
        same "$(</tmp/home/stderr)" $'plyfs: no changes\nplyfs: no changes'
        exits 1 nothing_is_left
        kill -KILL "$COPROC_PID"
        exits 137 wait "$COPROC_PID"
        eventually nobody_sleeps
        eventually eval 'plyfs run --lower top -- true && nothing_is_left'
    done
}

test_without_namespaces_no_write_is_real() { # as root
    local before change
    echo a | tee ~/outside >~/out
    give_to_user
    before=$(tree_of . && stat -c '%a %Y %Z' ~/outside)
    exits 0 without_namespaces plyfs run --lower base -- sh -ec '
        echo new >both; chmod 600 both; touch -d 2001-01-01 both; cp -p ../top/both copy
        echo more >>~/outside; echo x >"$TMPDIR/new"; cat both ~/outside >/dev/stdout' >/tmp/home/out
    same "$(xargs </tmp/home/out)" 'new a more'
    said 'M  both' 'A  copy' 'M  /tmp/home/outside' 'A  /tmp/new'
    for change in 'echo b >$0' 'rm $0' 'mv $0 .' 'ln $0 .' 'truncate -s 0 $0' 'touch $0.new' 'chmod 600 $0' \
        'chgrp 4242 $0' 'touch -c $0' 'setfattr -n user.a $0' 'chattr +A $0' 'ln -s $0 link; chmod 600 link' \
        'chmod 600 /dev/fd/3 3<$0' 'perl -e "chmod 0600, STDIN or exit 1" <$0'; do
        exits 0 without_namespaces plyfs run --lower base -- sh -c "! { $change; }" ~/outside
    done
    same "$(tree_of . && stat -c '%a %Y %Z' ~/outside)" "$before"
    nothing_is_left
}

test_without_namespaces_the_options_work_or_are_refused() { # as root
    mkdir ~/cache
    give_to_user
    without_namespaces plyfs run --lower base --upper upper -- sh -ec 'rm both "$TMPDIR/case/top/both"'
    same "$(without_namespaces plyfs apply --lower base --upper upper)" $'D  both\nD  /tmp/case/top/both'
    without_namespaces plyfs run --lower base --allow ~/cache --apply -- sh -ec 'touch new ~/cache/new; chmod 600 ~/cache/new'
    [[ -e base/new && -e ~/cache/new ]]
    exits 125 without_namespaces plyfs run --lower base --allow . -- rm "$PWD/base/new"
    exits 125 without_namespaces plyfs run --lower base --network none -- true
    said 'network namespace' AppArmor
    chmod 600 /dev/fuse
    exits 125 without_namespaces plyfs run --lower base -- rm "$PWD/base/new"
    said /dev/fuse user.max_user_namespaces
    [[ -e base/new ]]
}

test_without_namespaces_sockets_and_processes_are_confined() { # as root
    local name
    umask 0
    listen /tmp/beside && listen @abstract && listen /tmp/agent
    give_to_user
    for name in /tmp/beside @abstract; do
        same "$(ask "$name" without_namespaces plyfs run --lower base)" refused
    done
    same "$(SSH_AUTH_SOCK=/tmp/agent ask /tmp/agent without_namespaces plyfs run --lower base)" answer
    coproc { without_namespaces plyfs run --lower base -- sh -c 'setsid sleep 101 & ps -o ppid= $PPID; wait'; }
    read -r name <&"${COPROC[0]}"
    kill -KILL "$name"
    eventually nobody_sleeps
    eventually eval 'without_namespaces plyfs run --lower top -- true && nothing_is_left'
}
