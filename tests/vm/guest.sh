# shellcheck shell=bash
# Boots a Linux guest under QEMU, emulated, and runs a script in it. Source this file, then:
#
#   guest_tree tree script.sh               # busybox's sh runs the script, with -e
#   guest_add_program tree /usr/bin/getfattr
#   guest_pack tree initrd
#   guest_boot 60 -initrd initrd -drive file=disk,format=raw,if=virtio

guest_library=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
if ! command -v qemu-system-x86_64 >/dev/null; then
    echo "cannot run: qemu-system-x86_64 is missing; Debian has it in qemu-system-x86" >&2
    exit 1
fi
# Exported, so that a script that goes on as another user need not look again.
GUEST_FIXTURES=${GUEST_FIXTURES:-$("$guest_library/../../ci/fixtures")} || exit
export GUEST_FIXTURES

# guest_tree FOLDER SCRIPT: puts what a guest needs into FOLDER/guest. The folder can take more
# files, and becomes an initramfs or a layer of the guest's root.
guest_tree() {
    local busybox=$GUEST_FIXTURES/guest/busybox
    mkdir -p "$1"/{guest/bin,dev,proc,sys,mnt}
    cp -r "$GUEST_FIXTURES/guest/modules" "$1/guest"
    install "$busybox" "$1/guest/bin"
    install "$guest_library/init" "$1/guest/init"
    install -m 644 "$2" "$1/guest/script"
}

# guest_add_program FOLDER PROGRAM...: puts programs on the guest's PATH, with their libraries.
guest_add_program() {
    local program library
    for program in "${@:2}"; do
        install --strip "$program" "$1/guest/bin"
        for library in $(ldd "$program" | grep -o '/[^ ]*'); do
            install -D "$library" "$1$library"
        done
    done
}

# guest_pack FOLDER FILE: writes an initramfs.
guest_pack() {
    (cd "$1" && find . | "$GUEST_FIXTURES/guest/busybox" cpio -o -H newc -R 0:0) >"$2"
}

# guest_share SOCKET TAG: adds a virtiofs device to the array `guest_devices`.
guest_share() {
    guest_devices+=(-chardev "socket,id=$2,path=$1" -device "vhost-user-fs-pci,chardev=$2,tag=$2")
}

# guest_boot SECONDS [QEMU-ARGUMENT...]: prints what the script prints, and returns its status.
# If the script does not end, prints the console and returns 125. GUEST_APPEND adds to the
# kernel's command line, and `-action reboot=reset` lets the guest reboot.
guest_boot() {
    local logs status
    logs=$(mktemp -d)
    touch "$logs"/{console,output,status}
    timeout --verbose --foreground --kill-after 5 "$1" \
        qemu-system-x86_64 -accel tcg -M q35,memory-backend=ram -cpu max -m 512 \
        -object memory-backend-memfd,id=ram,size=512M,share=on \
        -nic none -nodefaults -display none -no-reboot \
        -serial "file:$logs/console" -serial "file:$logs/output" -serial "file:$logs/status" \
        -kernel "$GUEST_FIXTURES/guest/vmlinuz" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests \
            rdinit=/guest/init init=/guest/init ${GUEST_APPEND-}" \
        "${@:2}" </dev/null || : >"$logs/status"
    cat "$logs/output"
    status=$(tr -dc 0-9 <"$logs/status")
    if [[ -z $status ]]; then
        echo "the guest did not finish; its console:" >&2
        tail -n 40 "$logs/console" >&2
    fi
    rm -r "$logs"
    return "${status:-125}"
}
