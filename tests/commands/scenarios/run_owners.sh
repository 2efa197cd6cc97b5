# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shell inside the view.
# Files with owners and groups that the user namespace of plyfs run does not map. What is expected
# is what the same commands do to a copy of the files, without plyfs.

TEAM=1600 STRANGERS=1700 OTHER=1800

as_member() {
    setpriv --reuid "$PLAIN_UID" --regid "$PLAIN_UID" --groups "$TEAM" "$@"
}

# entry KIND OWNER:GROUP MODE PATH [ACL]
entry() {
    if [[ $1 == d ]]; then mkdir "$4"; else echo text >"$4"; fi
    chown "$2" "$4"
    chmod "$3" "$4"
    [[ ! ${5-} ]] || setfacl -m "$5" "$4"
}

# twice FUNCTION: has it fill the folders `native` and `held`.
twice() {
    local folder
    chown "$PLAIN_UID" /tmp/home
    for folder in native held; do
        entry d "$PLAIN_UID:$PLAIN_UID" 755 "$folder"
        (cd "$folder" && "$1")
    done
}

state_of() (
    cd "$1" || exit
    tree_of .
    find . -mindepth 1 ! -type l -print0 | sort -z | xargs -0 getfacl --numeric
)

# does_the_same SCRIPT [OPTION...]: in the folder, and then from outside it.
does_the_same() {
    local expected
    expected=$(cd native && as_member bash -c "$1" 2>&1)
    if (($# == 1)); then
        diff <(cd base && as_member plyfs run --backend fuse -- bash -c "cd ../held; { $1; } 2>&1") - <<<"$expected"
    fi
    (cd held && exits 0 as_member plyfs run --backend fuse "${@:2}" -- bash -c "{ $1; } 2>&1" >../seen)
    diff - seen <<<"$expected"
}

all_kinds() {
    local folder
    entry d 0:0 755 closed
    entry d 0:0 1777 sticky
    entry d 0:0 777 open
    entry d "0:$TEAM" 2775 team
    entry d "$PLAIN_UID:$STRANGERS" 755 own
    for folder in closed sticky open team own; do
        entry f 0:0 644 "$folder/root"
        entry f 0:0 666 "$folder/world"
        entry f "$OTHER:$TEAM" 664 "$folder/team-writes"
        entry f "$OTHER:$TEAM" 640 "$folder/team-reads"
        entry f "$OTHER:$TEAM" 646 "$folder/team-may-less"
        entry f "$OTHER:$STRANGERS" 664 "$folder/strangers"
        entry f "$PLAIN_UID:$TEAM" 640 "$folder/own"
        entry f 0:0 600 "$folder/acl-user" "u:$PLAIN_UID:rw,u:$OTHER:r"
        entry f 0:0 600 "$folder/acl-reads" "g:$TEAM:r,g:$STRANGERS:rw"
        entry f 0:0 644 "$folder/acl-masked" "g:$TEAM:rw,m::r"
    done
    entry f 0:0 600 closed/secret
    ln -s world sticky/link
}

test_exactly_the_real_rights_hold() { # as root
    twice all_kinds
    does_the_same 'try() { if eval "$1" >/dev/null 2>&1; then echo "$f: $1"; fi; }
        for f in */*; do
            try "test -r $f"; try "test -w $f"; try "cat $f"; try "echo more >>$f"
            try "truncate -s 2 $f"; try "touch $f"; try "touch -d 2001-01-01 $f"; try "chmod g+x $f"
            try "setfattr -n user.a -v b $f"; try "setfacl -m o::rwx $f"
            try "mv $f $f.moved && mv $f.moved $f"; try "rm -f $f && test ! -e $f"
        done
        for f in *; do try "touch $f/new"; try "mkdir $f/dir"; try "chmod o+t $f"; done'
}

shared_files() {
    entry f "$PLAIN_UID:$TEAM" 640 own-group
    entry f "$PLAIN_UID:$PLAIN_UID" 644 own-acl "g:$STRANGERS:r,u:$OTHER:rw"
    entry f "$PLAIN_UID:$PLAIN_UID" 644 acl-dropped "g:$STRANGERS:r"
    entry f "$OTHER:$TEAM" 664 theirs
    entry f 0:0 644 roots
    entry d "$PLAIN_UID:$TEAM" 2775 setgid
    entry d "$OTHER:$TEAM" 2775 their-setgid
    entry d "$PLAIN_UID:$PLAIN_UID" 755 inherits "d:g:$STRANGERS:rwx,d:u:$OTHER:r"
}

test_true_ids_are_kept_and_applied() { # as root
    twice shared_files
    does_the_same 'set -e; for f in own-group own-acl theirs; do echo more >>$f; done
        chown --reference=own-group own-group; rm -f roots
        setfacl -m "u:$(id -u):rw" own-acl; setfacl -b acl-dropped; setfacl -m o::- setgid
        for d in setgid their-setgid inherits; do
            touch $d/file; mkdir $d/dir; touch $d/dir/file; ln -s file $d/link
        done; echo done' --apply
    # apply replaces files, and a plain user cannot give one away.
    chown "$PLAIN_UID" native/theirs
    diff <(state_of native) <(state_of held)
}

test_root_of_a_container_has_only_its_real_rights() { # as root
    twice all_kinds
    local script='for f in {closed,sticky,own}/{root,world,own}; do
        for try in "echo more >>$f" "chmod 600 $f" "rm -f $f"; do
            if eval "$try" 2>/dev/null; then echo "$try"; fi
        done
    done; touch closed/new 2>/dev/null || touch sticky/new'
    local expected
    expected=$(cd native && as_member unshare --map-root-user bash -c "$script")
    cd held || return
    diff - <(as_member unshare --map-root-user --mount plyfs run --backend fuse -- bash -c "$script") <<<"$expected"
}

test_git_trusts_no_repository_of_another_user() { # as root
    chown "$PLAIN_UID" /tmp/home base
    git init -q /tmp/theirs
    chown -R "$OTHER" /tmp/theirs
    cd base || return
    exits 128 as_member plyfs run --backend fuse -- git -C /tmp/theirs status
    said "dubious ownership"
}
