# shellcheck shell=bash
# The process of `plyfs virtiofs`: its socket, signals, confinement and refusals. No guest boots.

# serve ARGUMENT...: starts a server on fs.sock, and leaves its process id in `server`.
serve() {
    plyfs virtiofs --socket-path fs.sock --lower base --upper upper --json "$@" >report 2>log &
    server=$!
    eventually grep -q ' 00010000 .* fs.sock$' /proc/net/unix
}

# A VMM that connects, asks for the device's features, and stays until `hang_up`.
attach() {
    perl -MIO::Socket::UNIX -e '
        $vmm = IO::Socket::UNIX->new(Peer => "fs.sock") or die $!;
        syswrite $vmm, pack "LLL", 1, 1, 0;
        sysread($vmm, $reply, 20) == 20 or die "no reply";
        open $done, ">attached";
        select undef, undef, undef, 0.02 until -e "hang-up"' &
    eventually test -e attached
}

hang_up() {
    touch hang-up
    wait "$server"
}

test_is_confined_and_ends_with_its_vmm() { # as root userns user
    serve --tag share --cache always --thread-pool-size 2
    same "$(stat -c %a fs.sock)" 600
    attach
    same "$(grep -h '^Seccomp:' /proc/"$server"/task/*/status | sort -u)" $'Seccomp:\t2'
    kill -USR1 "$server"
    eventually test -s report
    hang_up
    same "$(jq -c .requests report)" $'{}\n{}'
    same "$(<log)" ""
    [[ ! -e fs.sock ]]
}

test_a_signal_removes_the_socket() { # as user
    serve
    kill -USR1 "$server"
    eventually test -s report
    kill "$server"
    wait "$server"
    [[ ! -e fs.sock ]]
}

test_replaces_only_a_stale_socket() { # as user
    serve
    kill -KILL "$server"
    exits 137 wait "$server"
    [[ -S fs.sock ]]
    serve
    exits 1 plyfs virtiofs --socket fs.sock --lower base --upper second
    said 'another program listens there'
    [[ ! -e second && ! -e second.work ]]
    attach
    hang_up
    exits 1 plyfs virtiofs --socket base/both --lower top
    said 'is no socket'
    same "$(<base/both)" base
}

test_takes_an_inherited_socket() { # as user
    perl -MIO::Socket::UNIX -e '
        $^F = 99;
        $socket = IO::Socket::UNIX->new(Local => "fs.sock", Listen => 1) or die $!;
        open $done, ">listening";
        exec qw(plyfs virtiofs --lower base --fd), fileno $socket' &
    server=$!
    eventually test -e listening
    attach
    hang_up
}

test_refuses_bad_input() { # as user
    exits 1 plyfs virtiofs --socket fs.sock --lower missing
    said missing
    exits 1 plyfs virtiofs --fd 9 --lower base 9<base/both
    said '--fd 9' 'no listening Unix socket'
    exits 1 plyfs virtiofs --socket "$(printf %0200d 0)" --lower base
    said '107 bytes'
    exits 2 plyfs virtiofs --socket fs.sock --tag "$(printf %037d 0)" --lower base
    said '36 bytes'
    [[ ! -e fs.sock ]]
}

test_says_how_to_install_virtiofsd() { # as userns
    mount -t tmpfs tmpfs /usr/libexec
    exits 1 env PATH=/tmp/bin plyfs virtiofs --backend kernel --socket fs.sock --lower base
    said 'apt install virtiofsd'
}
