# shellcheck shell=bash
# A containerd and a snapshotter in the current folder. The caller has a private /run and network.

PATH=/tmp/fixtures/containerd:$PATH
SOCKET=/run/plyfs-snapshotter/socket
export CONTAINERD_ADDRESS=$PWD/containerd.sock CONTAINERD_SNAPSHOTTER=plyfs CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1

is_containerd_2() {
    [[ -e /tmp/fixtures/containerd/plyfs.toml ]]
}

# call SOCKET METHOD FIELD=TEXT...: a call of the snapshot API, in which field 4 is LABEL=TEXT.
# Prints its status code, and leaves its message in the file `answer`.
call() {
    perl -e '
        sub field { my ($number, $text) = @_; chr($number << 3 | 2) . varint(length $text) . $text }
        sub varint { my $n = shift; $n < 128 ? chr $n : chr($n & 127 | 128) . varint($n >> 7) }
        print pack "xN/a", join "", map {
            my ($number, $text) = split /=/, $_, 2;
            my ($label, $value) = split /=/, $text, 2;
            field($number, $number == 4 ? field(1, $label) . field(2, $value) : $text)
        } @ARGV' "${@:3}" |
        curl --silent --http2-prior-knowledge --unix-socket "$1" --data-binary @- --dump-header - --output answer \
            --header content-type:application/grpc --header containerd-namespace:default \
            "http://localhost/containerd.services.snapshots.v1.Snapshots/$2" |
        sed -n 's/^grpc-status: \([0-9]*\).*/\1/p'
}

answers() {
    [[ $(call "$SOCKET" List) == 0 ]]
}

# start_snapshotter [OPTION...]
start_snapshotter() {
    plyfs snapshotter --socket "$SOCKET" --store store "$@" 2>>snapshotter.log &
    snapshotter=$!
    eventually answers
}

# stop_snapshotter SIGNAL
stop_snapshotter() {
    kill "-$1" "$snapshotter"
    wait "$snapshotter" || [[ $1 == KILL ]]
}

is_connected() {
    ctr snapshots list >/dev/null 2>&1
}

# containerd 2 reads the file that the package ships.
start_containerd() {
    {
        echo "root = '$PWD/containerd'"
        echo "state = '/run/containerd'"
        if is_containerd_2; then
            echo "version = 3"
            echo "imports = ['/tmp/fixtures/containerd/plyfs.toml']"
            echo "disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri']"
        else
            echo "version = 2"
            echo "disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.grpc.v1.cri']"
            echo "proxy_plugins.plyfs = { type = 'snapshot', address = '$SOCKET' }"
        fi
        echo "grpc.address = '$CONTAINERD_ADDRESS'"
    } >containerd.toml
    containerd --config containerd.toml >containerd.log 2>&1 &
    eventually test -S "$CONTAINERD_ADDRESS"
    eventually is_connected
}

# contained IMAGE COMMAND...
contained() {
    ctr run --rm --cgroup '' "$1" "c$BASHPID-$RANDOM" "${@:2}" </dev/null
}
