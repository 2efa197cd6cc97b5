#!/bin/bash
# `diff`, `apply` and `commit` of a VM's disk. The host's kernel plays the guest; tests/vm/disks boots one.

# shellcheck source=/dev/null
. /tmp/tests/scenarios/vm_disk.sh

DISK=vm/upper.ext4

# boot [OPTION]: the guest's root is `guest`.
boot() {
    mkdir -p lower state guest
    mount -t erofs -o loop,ro vm/lower.raw lower
    mount -t ext4 -o loop $DISK state
    mount -t overlay -o "lowerdir=lower,upperdir=state/upper,workdir=state/work${1:+,$1}" overlay guest
}

shut_down() {
    umount guest state lower
}

new_disks() {
    as_user plyfs vm-disk --image one --format raw --size 64M --force vm >/dev/null
}

test_the_committed_image_shows_the_guests_tree() { # as root
    small_image_of_user
    local options before
    for options in redirect_dir=off metacopy=on; do
        new_disks
        boot $options
        change guest
        chown 100000:70000 guest/first guest/NAME && chown -h 5:6 guest/short
        chmod 4755 guest/first && chmod 0 guest/many guest/hole
        setcap cap_net_raw=ep guest/first
        mknod guest/null c 1 3 && mknod guest/disk b 259 70000
        fallocate --length 1M guest/reserved && touch guest/$'\xff\n'
        # These would be markers on the host.
        setfattr -n user.overlay.opaque -v y guest/etc
        setfattr -n user.containers.override_stat -v 9:9:4777 guest/sparse
        setfattr -n trusted.note -v 1 guest/sparse
        # The root keeps the image's attributes, and a directory's size is its filesystem's own.
        setfattr -x user.root guest && touch --reference lower guest
        facts_of guest >expected
        shut_down
        before=$(sha256sum $DISK)
        as_user plyfs commit --image one --upper $DISK next
        plyfs mount -o userxattr --image next merged
        facts_of merged | diff -a expected -
        plyfs unmount merged
        same "$(sha256sum $DISK)" "$before"
    done
    same "$(find /tmp -maxdepth 1 -name 'plyfs-*')" ''
}

test_diff_lists_what_the_guest_did() { # as root
    small_image_of_user
    new_disks
    boot
    echo more >>guest/etc/kept && rm -r guest/old && chmod 600 guest/big && echo new >guest/new
    shut_down
    same "$(as_user plyfs diff --image one --upper $DISK)" $'m  big\nM  etc/kept\nA  new\nD  old/'
    contains "$(plyfs diff --patch --image one --upper $DISK)" '+more' '+new'
}

test_apply_brings_the_changes_to_a_folder() { # as root
    small_image_of_user
    as_user cp -r a.d project
    as_user plyfs image import project one
    new_disks
    boot
    echo guest >>guest/etc/kept && rm -r guest/old && ln -s big guest/link
    cp /bin/true guest/program && chmod 4755 guest/program && mknod guest/null c 1 3
    shut_down
    as_user chmod 700 project/etc
    as_user cp -a project spare
    echo mine >project/etc/kept && echo mine >project/kind
    exits 1 as_user plyfs apply --image one --lower project --upper $DISK
    said 'applied nothing' etc/kept --force
    [[ ! -e project/link ]]
    exits 1 as_user plyfs apply --image one --lower project --upper $DISK -- etc && said 'applied nothing'
    as_user plyfs apply --image one --lower project --upper $DISK -- link
    [[ -L project/link && ! -e project/program ]]
    exits 1 plyfs discard --image one --upper $DISK -- link && said 'never writes'
    exits 0 as_user plyfs apply --force --image one --lower project --upper $DISK
    said 'the device "null"' 'setuid'
    same "$(cat project/etc/kept project/kind | xargs) $(readlink project/link)" 'a guest mine big'
    same "$(stat -c '%a %u' project/{etc,program} | xargs)" "700 $PLAIN_UID 755 $PLAIN_UID"
    [[ ! -e project/null && ! -d project/old ]]
    exits 0 plyfs apply --image one --lower spare --upper $DISK
    same "$(stat -c %a spare/program) $(tail -n 1 spare/etc/kept)" '755 guest'
    exits 1 plyfs apply --image one --upper $DISK && said 'plyfs commit'
}

test_an_unclean_or_foreign_disk_is_refused() { # as root
    small_image_of_user
    new_disks
    boot
    : >guest/new && sync -f state
    cp $DISK crashed.ext4
    exits 1 plyfs diff --image one --upper $DISK && said $DISK 'in use'
    shut_down
    exits 1 plyfs commit --image one --upper crashed.ext4 next && said crashed.ext4 'not shut down cleanly' e2fsck
    e2fsck -p crashed.ext4 || (($? == 1))
    same "$(plyfs diff --image one --upper crashed.ext4)" 'A  new'
    plyfs image import base other
    exits 1 plyfs commit --image other --upper $DISK next && said 'other layers'
    exits 1 plyfs diff --lower base --upper $DISK && said --image
    exits 1 plyfs diff --image one --upper vm/lower.raw && said 'neither a folder nor'
    truncate -s 32M $DISK
    exits 1 plyfs diff --image one --upper $DISK && said 'cut short'
    same "$(names)" 'one other'
}

test_a_damaged_disk_is_refused_and_leads_nowhere() { # as root
    small_image_of_user
    new_disks
    boot
    mkdir guest/dir && echo data | tee guest/{a,b} && ln -s "$PWD/top" guest/twin1 && mkdir guest/twin2
    : >guest/twin2/escaped && : >guest/sl_sh
    shut_down
    # damaged CAUSE DEBUGFS-COMMAND...
    damaged() {
        cp $DISK bad.ext4
        printf '%s\n' "${@:2}" | debugfs -w -f - bad.ext4 >/dev/null 2>&1
        exits 1 plyfs diff --image one --upper bad.ext4 && said damaged "$1"
    }
    damaged twice 'link upper upper/dir/circle'
    damaged twice 'copy_inode upper/a upper/b'
    damaged 'past its end' 'sif upper/a block[5] 99999999'
    damaged 'no type' 'sif upper/a mode 0'
    local edit
    for edit in s/twin2/twin1/ 's,sl_sh,../..,'; do
        LC_ALL=C sed "$edit" $DISK >bad.ext4
        exits 1 plyfs diff --image one --upper bad.ext4 && said 'impossible name'
    done
    same "$(ls top)" both
}
