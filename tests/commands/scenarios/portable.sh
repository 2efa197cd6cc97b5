# shellcheck shell=bash
# What plyfs does on macOS. These run instead of all others, with `--features portable`.

mount_it() {
    plyfs mount --backend fuse --lower top --lower base --upper upper merged "$@"
}

sockets() {
    find /tmp -maxdepth 1 -type s -name '.plyfs-*' | wc -l
}

has_nodes() {
    [[ $(status_of merged .nodes) == "$1" ]]
}

test_lifecycle() { # as root user
    # The substitution ends only if the server has let go of stdout.
    pid=$(mount_it --json | jq .pid)
    same "$(status_of merged .pid)" "$pid"
    same "$(cat merged/both merged/dir/file)" $'top\ndeep'
    echo new >merged/new
    rm merged/both
    same "$(ls merged)" $'dir\nnew'
    same "$(status_of merged '.requests | [has("open", "readdir", "readdirplus")]')" '[true,true,false]'
    same "$(plyfs diff merged --json | jq -c '[.changes[].path] | sort')" '["both","new"]'
    same "$(sockets)" 1
    (cd merged && exits 1 env -C .. plyfs unmount merged && said busy)
    plyfs unmount merged
    same "$(sockets)" 0
    eventually has_exited "$pid"
    plyfs check --lower top --lower base --upper upper
    mount_it
    same "$(ls merged)" $'dir\nnew'
}

test_failures_reach_the_caller() { # as user
    exits 1 plyfs mount --lower absent merged
    said absent
    exits 125 plyfs run --image debian -- true
    said 'needs Linux' 'plyfs mount --image'
    exits 125 plyfs run --memory 1G -- true
    said 'needs Linux' --upper
}

test_killed_server() { # as root user
    pid=$(mount_it --json | jq .pid)
    kill -KILL "$pid"
    eventually has_exited "$pid"
    same "$(status_of merged .state)" dead
    plyfs unmount merged
    pid=$(mount_it --json | jq .pid)
    kill -TERM "$pid"
    eventually has_exited "$pid"
    same "$(type_of merged)" ''
}

test_refresh_and_apply() { # as user
    plyfs mount --lower base --upper upper merged
    same "$(cat merged/both)" base
    echo changed >base/both
    plyfs refresh merged
    same "$(cat merged/both)" changed
    echo more >>merged/dir/file
    plyfs apply merged
    same "$(cat base/dir/file merged/dir/file)" $'deep\nmore\ndeep\nmore'
}

# Each command's outcome for a plain user, in the folder given.
attempts() {
    local command
    cd "$1" || return
    while read -r command; do
        if as_user sh -c "$command" >/dev/null 2>&1; then echo "yes $command"; else echo "no $command"; fi
    done <<'END'
cat secret
cat grouped
cat closed/file
ls closed
ls blind
cat blind/file
echo >>readonly
echo >>shared
perl -e 'truncate "readonly", 0 or die'
test -w readonly
test -w shared
./program
./private-program
touch fixed/new
mkdir fixed/new
ln -s x fixed/new
rm -f fixed/file
mv fixed/file open/
mv open/file fixed/new
mv open/folder sticky/
mv open/folder open/renamed
rm -f open/file
rm -f sticky/file
touch sticky/mine && mv sticky/mine sticky/file
rm sticky/mine
chmod 777 shared
chmod 600 mine
chown 0 mine
chgrp 1 mine
chmod 2755 foreign-group
chgrp "$(id -g)" foreign-group
touch shared
touch -d yesterday shared
touch -d yesterday mine
touch readonly
echo >>setuid
truncate -s 1 setgid
umask 777 && echo text >open/unreadable
setfattr -n user.a -v b readonly
setfattr -n user.a -v b shared
setfattr -n user.a -v b sticky
END
    find . -printf '%p %m %U %G\n' | sort
}

test_permissions_are_the_kernels() { # as root
    mkdir -p tree/{closed,blind,fixed,open/folder,sticky}
    (
        cd tree || exit
        touch {closed,blind,fixed,open,sticky}/file secret grouped readonly shared mine setuid setgid foreign-group
        cp /bin/true program && cp /bin/true private-program
        chown "$PLAIN_UID" mine foreign-group && chgrp "$PLAIN_UID" grouped
        chmod 700 closed secret && chmod 711 blind program && chmod 744 private-program
        chmod 777 open && chmod 1777 sticky && chmod 640 grouped && chmod 666 shared
        chmod 6777 setuid && chmod 2666 setgid
    )
    cp -a tree plain
    plyfs mount --lower tree --upper upper merged
    diff <(attempts plain) <(attempts merged)
    contains "$(attempts merged)" 'no cat secret' 'yes cat grouped'
}

test_nodes_are_bounded_and_found_again() { # as root
    mkdir -p base/many base/far/away
    (cd base/many && seq 20000 | xargs touch)
    echo far >base/far/away/file
    echo held >base/held
    mount_it
    exec 3<merged/held
    rm merged/held
    mv merged/dir/file merged/dir/moved
    cd merged/far/away || return
    number=$(stat -c %i . file ../../dir/moved)
    same "$(find ../../many -type f -size 0 | wc -l)" 20000
    (($(status_of /tmp/case/merged .nodes) < 10000))
    same "$(cat file ../../dir/moved - <&3)" $'far\ndeep\nheld'
    same "$(stat -c %i . file ../../dir/moved)" "$number"
}

test_removed_files_are_let_go() { # as user
    mount_it
    before=$(status_of merged .nodes)
    for name in {1..50}; do
        echo text >"merged/new$name"
        mv "merged/new$name" merged/last
    done
    rm merged/last
    eventually has_nodes "$before"
}

test_positions_hold_across_opens() { # as user
    touch base/dir/lower{1..300}
    mount_it
    touch merged/dir/upper{1..300}
    same "$(perl -e 'my $at = 0; while (1) {
        opendir(my $dir, "merged/dir") or die; seekdir($dir, $at);
        my $name = readdir($dir) // last; $at = telldir($dir);
        print "$name\n"; unlink "merged/dir/$name" if $name =~ /7$/ }' | sort | uniq -u | wc -l)" 603
}

test_run() { # as root user
    cd base || return
    before=$(tree_of .)
    exits 3 plyfs run -- sh -c 'pwd; rm both; touch ~/real; mkdir -p a/b; chmod 500 a; exit 3' >~/where
    [[ ! -e ~/real ]]
    said both discarded
    contains "$(</tmp/home/where)" /plyfs-run-
    same "$(tree_of .)" "$before"
    same "$(cd dir && plyfs run --lower .. -- cat file)" deep
    plyfs run --apply -- sh -c 'echo made >made'
    same "$(<made)" made
    plyfs run -- sh -c 'mkdir -p a/b; chmod 0 a'
    plyfs run --upper ../kept -- touch kept
    [[ -e ../kept/kept && ! -e kept ]]
    plyfs run --allow ~ -- sh -c 'touch /tmp/home/started; exec sleep 60' &
    eventually test -e /tmp/home/started
    kill -TERM $!
    exits 143 wait $!
    same "$(find /tmp -maxdepth 1 -name 'plyfs-run-*')$(sockets)" 0
    contains "$(plyfs doctor)" 'fuse    plyfs run    works'
}

test_workspaces() { # as root user
    cd base || return
    exits 0 plyfs run -W fix -- sh -c 'echo one >>both; rm -r dir; ln both twin; chmod 0 twin'
    exits 0 plyfs run -W fix -- sh -c 'chmod 644 both; echo two >>twin; mkdir dir'
    plyfs workspace fork fix other
    plyfs undo -W fix --to 0 >/dev/null
    same "$(exits 0 plyfs run -W fix -- cat both dir/file | xargs)" 'base deep'
    same "$(plyfs diff -W other | xargs)" 'M both D dir/file A twin'
    plyfs discard -W other -- dir >/dev/null
    plyfs apply -W other >/dev/null
    same "$(cat both dir/file | xargs) $(stat -c %h twin)" 'base one two deep 2'
    plyfs workspace remove fix other
    same "$(findmnt -t fuse,fuse.plyfs)" ''
}
