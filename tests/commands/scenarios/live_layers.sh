# shellcheck shell=bash disable=SC2016 # perl and inner shells expand them
# What programs notice of `apply` and `refresh` on a mount that they are using.

mount_layers() {
    plyfs mount --lower top --lower base --upper upper "$@" merged
}

# Reads through the descriptor itself, where /dev/fd would open the file anew.
read_from() {
    perl -e 'open my $file, "<&=", shift or die $!; sysseek $file, 0, 0; sysread $file, $_, 99 or die $!; print' "$1"
}

test_descriptors_outlive_apply() { # as root userns user
    echo gone >top/removed
    mount_layers
    exec 3<>merged/new 4<merged/both 5<merged/removed 6<>merged/temporary 7>>merged/dir/file
    echo one >&3
    echo scratch >&6
    echo more >&7
    rm merged/{removed,temporary}
    echo replacement >merged/next
    mv merged/next merged/both
    plyfs apply merged
    same "$(ls -A upper)" ''
    echo two >&3
    echo again >&6
    echo most >&7
    same "$(read_from 3) $(read_from 4) $(read_from 5) $(read_from 6)" $'one\ntwo top gone scratch\nagain'
    exec 3<&- 4<&- 5<&- 6<&- 7<&-
    same "$(cat top/{new,both,dir/file})" $'one\nreplacement\ndeep\nmore'
    plyfs unmount merged
    mount_layers
    same "$(cat merged/{new,dir/file})" $'one\ntwo\ndeep\nmore\nmost'
    same "$(ls merged)" $'both\ndir\nnew'
}

test_a_shared_mapping_outlives_apply() { # as root user
    head -c 4096 /dev/zero | tr '\0' . >top/mapped
    mount_layers
    # Perl stores into a mapping by having read(2) fill it.
    perl -e 'require "syscall.ph";
        open my $file, "+<", "merged/mapped" or die $!;
        my $at = syscall(&SYS_mmap, 0, 4096, 3, 1, fileno $file, 0);
        close $file;
        sub store {
            pipe my $out, my $in;
            syswrite $in, $_[1];
            syscall(&SYS_read, fileno $out, $at + $_[0], 1) == 1 or die $!;
        }
        sub flush { syscall(&SYS_msync, $at, 4096, 4) == 0 or die $! }
        store 0, "a"; flush; store 1, "b";
        system("plyfs", "apply", "merged") == 0 or die;
        store 2, "c"; flush'
    plyfs unmount merged
    [[ $(head -c 4 top/mapped) == a[b.].. ]]
    same "$(head -c 4 upper/mapped)" abc.
}

test_writers_lose_nothing_to_apply() { # as root user
    mount_layers
    local writer writers=() applies=0
    for writer in 1 2 3; do
        (
            exec 3>>merged/log-$writer
            for ((line = 1; line < 20 || applies < 5; line++)); do
                echo $line >&3
                mkdir merged/$writer-new
                echo $line >merged/$writer-new/file
                rm -rf merged/$writer-old
                mv merged/$writer-{new,old}
                read -r applies <progress || applies=0
            done
            echo $((line - 1)) >lines-$writer
        ) 2>>errors &
        writers+=($!)
    done
    echo 0 >progress
    for applies in {1..5}; do
        plyfs apply merged >/dev/null
        echo "$applies" >progress
    done
    for writer in "${writers[@]}"; do wait "$writer" || fail "$(<errors)"; done
    plyfs apply merged >/dev/null
    plyfs unmount merged
    for writer in 1 2 3; do
        same "$(<top/log-$writer)" "$(seq "$(<lines-$writer)")"
        same "$(<top/$writer-old/file)" "$(<lines-$writer)"
    done
}

test_applied_links_stay_one_file_while_in_use() { # as root user
    mount_layers
    echo one >merged/first
    ln merged/first merged/dir/second
    exec 3>>merged/dir/second
    plyfs apply merged
    [[ top/first -ef top/dir/second ]]
    echo two >&3
    same "$(cat top/first)" one
    exec 3>&-
    plyfs unmount merged
    same "$(cat upper/{first,dir/second})" $'one\ntwo\none\ntwo'
}

test_a_moved_folder_stays_a_working_folder() { # as root
    mount_layers -o redirect_dir=on,metacopy=on
    mv merged/dir merged/moved
    chmod 600 merged/moved/file
    (cd merged/moved && plyfs apply /tmp/case/merged && echo new >beside && same "$(cat file)" deep)
    same "$(cat top/moved/file merged/moved/beside)" $'deep\nnew'
    same "$(ls merged)" $'both\nmoved'
}

test_refresh_shows_each_kind_of_change() { # as root userns user
    echo old | tee top/{replaced,deleted,rewritten,retyped} >/dev/null
    mount_layers
    echo mine >merged/own
    tree_of merged >/dev/null
    [[ ! -e merged/added && ! -e merged/dir/added ]]
    echo new | tee top/{added,next,rewritten,own} base/dir/added >/dev/null
    mv top/next top/replaced
    rm top/{deleted,both,retyped}
    mkdir top/{retyped,dir}
    chmod 700 top/dir
    plyfs refresh merged
    same "$(cat merged/{added,dir/added,replaced,rewritten,both,own} | xargs)" 'new new new new base mine'
    [[ ! -e merged/deleted && -d merged/retyped ]]
    same "$(stat -c %a merged/dir)" 700
    same "$(cd merged && echo *)" 'added both dir own replaced retyped rewritten'
}

test_refresh_never_swaps_the_data_of_an_open_file() { # as root user
    mount_layers
    exec 3<merged/both
    echo other >top/next
    mv top/next top/both
    plyfs refresh merged
    same "$(cat merged/both)" other
    [[ $(read_from 3 || true) != oth* ]]
    rm top/both base/both
    plyfs refresh merged
    plyfs apply merged
}

test_refresh_keeps_unchanged_files_cached() { # as root user
    seq 50 | split --lines 1 - top/file-
    # Longer than the slack that refresh gives the clock of file times.
    sleep 1.2
    mount_layers
    cat merged/file-* >/dev/null
    local before
    before=$(status_of merged '.requests | [.read, .lookup]')
    contains "$before" '[50,'
    plyfs refresh merged
    same "$(cat merged/file-*)" "$(seq 50)"
    same "$(status_of merged '.requests | [.read, .lookup]')" "$before"
}
