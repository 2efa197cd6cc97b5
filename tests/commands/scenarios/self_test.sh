# shellcheck shell=bash
# doctor --self-test. The portable build runs these too.

# A PATH on which PROGRAM is the script on standard input.
with_broken() {
    mkdir -p ~/bin
    install /dev/stdin ~/bin/"$1"
    echo ~/bin:"$PATH"
}

test_passes_and_leaves_nothing() { # as root user
    mkdir ~/temporary
    report=$(TMPDIR=~/temporary PLYFS_WORKSPACE=mine plyfs doctor --self-test) || fail "$report"
    contains "$report" "$(uname -r)" 'as the kernel: rename' 'run protects the real files' ' 0 skipped, 0 failed'
    same "$(ls -A ~/temporary)$(grep plyfs-test /proc/self/mounts || true)" ''
}

test_reports_a_fault_without_personal_paths() { # as user
    path=$(with_broken mv <<<$'#!/bin/sh\necho "mv: lost in $PWD, by $0" >&2')
    PATH=$path exits 1 plyfs doctor --self-test --json >report
    same "$(jq -c '[.checks[] | select(.result == "failed").name | sub(".*: "; "")]' report)" \
        '["rename","open-and-removed","case"]'
    # shellcheck disable=SC2016 # the report says so
    contains "$(<report)" 'kernel: - ./both' 'lost in $TEST/' 'by $PATH/mv'
    same "$(grep -c /tmp report || true)" 0
}

test_gives_up_what_hangs() { # as user
    path=$(with_broken cksum <<<$'#!/bin/sh\nexec sleep 600')
    PATH=$path exits 1 plyfs doctor --self-test --time-limit 3 >report
    contains "$(<report)" 'did not end within 1 s' 'the time was up'
    same "$(find /tmp -maxdepth 1 -name 'plyfs-test-*')$(grep plyfs-test /proc/self/mounts || true)" ''
}
