# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# Real files that change under plyfs run, and the machine's mounts in its view.

# shellcheck source=tests/commands/harness/session.sh
. /tmp/tests/harness/session.sh
cd base || exit

# becomes LINE OLD NEW: the line gives OLD until it gives NEW, and never anything else.
becomes() {
    local seen
    for _ in {1..500}; do
        seen=$(inside "$1")
        [[ $seen != "$3" ]] || return 0
        same "$seen" "$2"
        sleep 0.02
    done
    fail "'$1' never gave '$3'"
}

replace() {
    cat >"$1.new"
    mv "$1.new" "$1"
}

# Edits of each kind in the folder $1, which the view has cached.
follows_edits() {
    local file=$1/notes list="ls $1/box 2>/dev/null | xargs"
    echo short >"$file"
    mkdir "$1/box"
    eventually gives "cat $file" short
    echo SHORT | dd of="$file" conv=notrunc status=none
    becomes "cat $file" short SHORT
    echo longer >>"$file"
    becomes "cat $file" SHORT $'SHORT\nlonger'
    truncate -s 2 "$file"
    becomes "cat $file | od -An -c | xargs" 'S H O R T n l o n g e r n' 'S H'
    echo another file | replace "$file"
    becomes "cat $file" SH 'another file'
    chmod 600 "$file"
    becomes "stat -c %a $file" 644 600
    rm "$file"
    becomes "cat $file 2>/dev/null || echo gone" 'another file' gone
    ln -s box "$file"
    becomes "readlink $file" '' box
    ln -sfn elsewhere "$file"
    becomes "readlink $file" box elsewhere

    becomes "$list" '' ''
    echo one >"$1/box/one"
    becomes "$list" '' one
    same "$(inside "cat $1/box/one; test -e $1/box/two || echo no")" $'one\nno'
    mkdir "$1/other"
    echo two >"$1/other/two"
    mv "$1/box" "$1/old"
    mv "$1/other" "$1/box"
    eventually gives "$list; cat $1/box/two $1/old/one; test ! -e $1/box/one || echo stale" $'two\ntwo\none'
    rm -r "$1/box"
    becomes "test -d $1/box || echo gone" '' gone
}

test_edits_show() { # as root userns user
    begin_run plyfs run
    follows_edits .
    follows_edits /tmp/home
    end_run
}

test_edits_show_without_watches() { # as root
    # The limit is that of a user namespace of the test's own.
    begin_run as_user unshare --map-root-user sh -c \
        'echo 0 >/proc/sys/user/max_inotify_watches; exec "$@"' - plyfs run
    follows_edits .
    end_run
}

test_edits_show_on_a_filesystem_that_sends_no_events() { # as root
    mkdir ../real remote
    plyfs mount --backend fuse --lower ../top --upper ../real -o timeout=0 remote
    begin_run plyfs run
    same "$(inside cat remote/both)" top
    echo TOP 1<>../top/both
    plyfs refresh remote
    becomes 'cat remote/both' top TOP
    end_run
}

test_open_files_keep_their_contents() { # as root userns user
    seq 500000 | tee replaced >deleted
    echo unread >unread
    local whole
    whole=$(md5sum <replaced)
    begin_run plyfs run
    inside 'exec 3<replaced 4<deleted 5<unread; read -r a <&3; read -r b <&4'
    echo new | replace replaced
    rm deleted unread
    eventually gives 'cat replaced; ls deleted unread 2>/dev/null' new
    same "$(inside '{ echo $a; cat <&3; } | md5sum; { echo $b; cat <&4; } | md5sum; cat <&5')" \
        "$whole"$'\n'"$whole"$'\nunread'
    end_run
}

test_a_large_open_file_outlasts_the_descriptor_cache() { # as root user
    seq 500000 >large
    mkdir many
    for name in {1..300}; do echo "$name" >"many/$name"; done
    local whole
    whole=$(md5sum <large)
    begin_run prlimit --nofile=300 plyfs run
    inside 'exec 3<large; read -r first <&3; cat many/* >/dev/null'
    echo new | replace large
    eventually gives 'cat large' new
    same "$(inside '{ echo $first; cat <&3; } | md5sum')" "$whole"
    end_run
}

test_appends_go_to_the_true_end() { # as root userns user
    echo short | tee grown >shrunk
    begin_run plyfs run
    inside 'cat grown shrunk >/dev/null; exec 3>>grown 4>>shrunk'
    echo a much longer line >grown
    echo a >shrunk
    same "$(inside 'for n in 1 2; do echo $n >&3; echo $n >&4; done; cat grown shrunk')" \
        $'a much longer line\n1\n2\na\n1\n2'
    end_run
}

test_a_write_to_a_replaced_file_is_not_lost() { # as root user
    echo old >notes
    begin_run plyfs run --apply
    inside 'exec 3>>notes'
    echo new | replace notes
    eventually gives 'cat notes' new
    inside 'echo end >&3'
    becomes 'cat notes' new $'old\nend'
    echo 'exit 0' >&"$to_run"
    wait "$run_pid" && fail "the real file's replacement was no conflict"
    same "$(<notes)" new
}

test_changes_of_the_run_survive_their_real_folder() { # as root user
    begin_run plyfs run
    inside 'echo mine >dir/mine; mkdir fresh; rm -r fresh; cat dir/file' >/dev/null
    rm -r dir
    becomes 'ls dir | xargs' 'file mine' mine
    mkdir dir
    touch dir/later
    becomes 'ls dir | xargs' mine 'later mine'
    end_run
}

# Each version is one letter, at a length of its own.
SAVES='my $n; until (-e "stop") { my $c = 97 + $n++ % 26; open F, ">next"; print F chr($c) x ($c * 37 % 26 * 9000 + 5); close F; rename "next", "file"; select undef, undef, undef, 0.002 }'
READS='my %seen; local $/; for (1..1500) { open F, "file" or die "open: $!"; $_ = ""; 1 while $n = sysread F, $_, 65536, length; defined $n or die "read: $!"; $_ eq substr($_, 0, 1) x (ord() * 37 % 26 * 9000 + 5) or die "a mixture: ", length, " bytes of ", tr/a-z\0//sr; $seen{ord()} = 1; select undef, undef, undef, 0.001 } print keys %seen > 1 ? "whole" : "stuck"'

test_readers_see_whole_versions_of_a_file_that_is_saved_all_the_time() { # as root user
    perl -e "$SAVES" &
    eventually test -e file
    begin_run plyfs run
    same "$(inside "perl -e '$READS'")" whole
    touch stop
    end_run
}

test_a_file_that_is_cut_is_never_padded_with_zeros() { # as root user
    begin_run plyfs run
    for name in {1..150}; do
        echo a long line >"$name"
        eventually gives "stat -c %s $name" 12
        inside "exec 3<$name"
        printf "%s\n" 'read -r; tr "\0" 0 <&3; echo =end=' >&"$to_run"
        truncate -s 3 "$name"
        echo >&"$to_run"
        read -r seen <&"$from_run"
        same "$seen" 'a l=end='
    done
    end_run
}

test_a_lookup_lists_no_folder() { # as root user
    exits 0 strace -f -qq -y -o ../calls -e trace=getdents64 \
        plyfs run --backend fuse -- sh -c 'cat dir/file /tmp/case/top/both; ls ..' >/dev/null
    grep -q '</tmp/case>' ../calls
    same "$(grep -E '</tmp/case/(top|base/dir)>' ../calls || true)" ""
}

test_folders_that_cannot_be_read_let_lookups_through() { # as root
    mkdir -m 711 ../homes
    mkdir -m 700 ../homes/closed
    echo old >../homes/file
    begin_run as_user plyfs run
    same "$(inside 'cat ../homes/file; ls ../homes/new ../homes 2>&1 | wc -l')" $'old\n2'
    echo new | tee ../homes/new | replace ../homes/file
    becomes 'cat ../homes/file' old new
    eventually gives 'cat ../homes/new' new
    end_run
}

test_a_mount_that_does_not_answer_stops_no_sibling() { # as root
    mkdir -p ../mounts/{stopped,dead}
    echo here >../mounts/sibling
    local -A servers
    for name in stopped dead; do
        plyfs mount -f --backend fuse --lower ../top -o timeout=0 "../mounts/$name" &
        servers[$name]=$!
        eventually is_mounted "../mounts/$name"
    done
    kill -STOP "${servers[stopped]}"
    kill -KILL "${servers[dead]}"
    begin_run plyfs run
    same "$(inside 'cd ../mounts; echo *; cat sibling')" $'dead sibling stopped\nhere'
    touch ../mounts/new
    becomes 'echo *' 'dead sibling stopped' 'dead new sibling stopped'
    end_run
}

test_mount_roots_stay_and_special_files_show() { # as root userns
    local tries='rmdir disk; mv disk other; mv -T dir disk; rm bound; stat -c %F pipe socket'
    mkdir disk
    touch bound
    mount -t tmpfs tmpfs disk
    mount --bind both bound
    mkfifo pipe
    perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => "socket", Listen => 1) or die'
    begin_run plyfs run
    same "$(inside "$tries")" "$(bash -c "$tries" 2>&1)"
    end_run
}

test_churn_gives_no_error_but_a_missing_name() { # as root user
    # Edits in place, deletions, and files and folders that take each other's names.
    perl -e 'until (-e "stop") { my $n = int rand 4; my $what = rand;
        if ($what < 0.5) { open F, ">$n" and print F "x" x rand 40000; close F }
        elsif ($what < 0.6) { unlink $n, "$n/file"; rmdir $n }
        elsif ($what < 0.7) { unlink $n; mkdir $n; open F, ">$n/file"; print F "x"; close F }
        elsif ($what < 0.8) { rename $n, int rand 4 }
        else { open F, ">next"; print F "x" x rand 40000; close F; rename "next", $n }
        select undef, undef, undef, 0.001 }' &
    local churn=$! reads='sub check { $!{ENOENT} || $!{ENOTDIR} || $!{EISDIR} or die "@_: $!" }
        my $end = time + 4; while (time < $end) { opendir D, "." or die; for my $path (map { $_, "$_/file" } grep /\d/, readdir D) {
            open F, $path or check("open"), next; $_ = "";
            1 while $n = sysread F, $_, 65536, length; defined $n or check "read"; /[^x]/ and die "zeros";
        } select undef, undef, undef, 0.001 } print "sound"'
    begin_run plyfs run
    same "$(inside "perl -e '$reads'")" sound
    touch stop
    wait "$churn"
    eventually gives 'find . -type f | sort | xargs md5sum' "$(find . -type f | sort | xargs md5sum)"
    end_run
}

test_a_copy_takes_one_version() { # as root user
    # Each version has one number at both ends, and the first is written first.
    head -c $(((16 << 20) + 8)) /dev/zero | tr '\0' 0 >file
    begin_run plyfs run
    perl -e 'open F, "+<file"; for (1..15) { for my $at (0, 16 << 20) { sysseek F, $at, 0; syswrite F, sprintf "%08d", $_ }
        select undef, undef, undef, 0.002 }' &
    eventually gives 'chmod 600 file' ''
    local first last
    read -r first last <<<"$(inside 'head -c 8 file; echo -n " "; tail -c 8 file')"
    same "$((10#$first >= 10#$last))" 1
    end_run
}
