# shellcheck shell=dash disable=SC2154 # the host sets the sizes
# The guest's half of conformance/nfs/work, which adds a call of `within` for each of these jobs.
export HOME=/
mkdir -p /bin /tmp
ln -s /guest/bin/busybox /bin/sh
ip link set lo up

# within PORT OPTIONS JOB
within() {
    port=$({ plyfs-conformance bridge /dev/vport*p"$1" & } | head -n 1)
    mount -t nfs4 -o "$2,port=$port" 127.0.0.1:/plyfs /mnt
    cd /mnt || exit
    "job_$3"
    cd / && umount /mnt
    echo "ok the guest's job: $3, after $(cut -d . -f 1 /proc/uptime) s"
}

sum() {
    ./sum || echo $?
}

job_project() {
    test -z "$(git status --porcelain)"
    make --silent --jobs 2 2>&1 | sed "/skew\|in the future/d"
    test "$(sum)" = 36
    sed -i 's/return 8/return 18/' src/part8.c
    test "$(make 2>/dev/null | wc -l)" = 2
    test "$(sum)" = 46
    git mv src/part1.c src/first.c
    git commit --quiet --all --message second
    git checkout --quiet HEAD~
    test -e src/part1.c -a ! -e src/first.c
    git checkout --quiet main
    git repack -adq
    git fsck --full --no-progress
}

job_fsx() {
    command fsx -N "$operations" -S 1 -P /tmp file
}

# Linux makes no sidecars, so this does with them what macOS does.
job_attributes() {
    echo new >>edited
    # An editor saves under another name, with the attributes that it finds.
    echo new >saved
    cat ._replaced >._saved
    mv saved replaced
    cat /blue.appledouble >._labelled
    rm ._stripped
    echo new >made
    cat /blue.appledouble >._made
    mv made moved
    cmp ._moved /blue.appledouble
    test ! -e ._made
    echo new >plain
    cat /provenance.appledouble >._plain
    test -z "$(find . -name '._*')"
    echo text >._plain
}

job_closing() {
    echo new >>edited
    for name in $(seq 20); do echo new >"$name"; done
}

list() {
    # A pattern only reads the names.
    test "$(printf '%s\n' folder/* | uniq | wc -l)" = "$1"
}

job_few() {
    list "$few"
}

job_many() {
    list "$many"
}
