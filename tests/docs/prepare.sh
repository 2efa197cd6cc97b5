# shellcheck shell=bash
# What the manual's commands assume. ci/docs calls these as root, in its throwaway view.

REGISTRY=127.0.0.1:5000

# The command as it is run: the registry is ours.
adapt() {
    echo "${1//'docker://debian:12'/--tls-verify=false docker://$REGISTRY/debian:12}"
}

# A root of busybox stands in for Debian, since every block gets a store of its own.
prepare_machine() {
    install /run/share/plyfs{,-faults} /usr/local/bin
    install -D /run/share/guest/busybox root/bin/busybox
    ln -s busybox root/bin/sh
    install -D /dev/null root/etc/motd
    umoci init --layout oci
    umoci new --image oci:debian
    umoci insert --image oci:debian root /
    umoci config --image oci:debian --config.cmd sh
    chmod -R a+rX oci
    echo "{version: 0.1, storage: {inmemory: {}}, http: {addr: '$REGISTRY'}}" >registry.yml
    docker-registry serve registry.yml >registry.log 2>&1 &
    until [[ $(ss -Hltn) ]]; do sleep 0.05; done
    skopeo copy --quiet --dest-tls-verify=false oci:oci:debian "docker://$REGISTRY/debian:12"
    mkdir -p /srv/{app,new,base}
}

unmount_all() {
    findmnt --noheadings --list --types fuse.plyfs --output TARGET | xargs -rn 1 plyfs unmount
}

prepare_block() {
    cd /tmp || exit
    unmount_all || [[ ! $(findmnt --types fuse.plyfs) ]]
    [[ ! -d tester ]] || as_user bash -ec 'plyfs workspace list --quiet | xargs -r plyfs workspace remove --force'
    rm -rf tester /vms
    install -d -o tester -g 4242 tester tester/project /vms
    cd tester/project || exit
    # shellcheck disable=SC2016 # the user's shell expands it
    as_user bash -ec 'mkdir docs merged
        for folder in app base files old patches; do mkdir $folder && echo text >$folder/$folder.txt; done
        touch README.md notes.txt && printf "test:\n\ttouch tested\n" >Makefile
        plyfs image import oci:/tmp/oci:debian debian >/dev/null'
}

# The guest does as docs/guides/virtual-machines.md says, and leaves a file.
prepare_guest() {
    cp /run/share/guest/vmlinuz .
    mkdir -p initramfs/mnt
    cp -r /run/share/guest/modules initramfs
    install /run/share/guest/busybox initramfs
    install /dev/stdin initramfs/init <<'END'
#!/busybox sh
for module in $(/busybox cat /modules/order); do /busybox insmod /modules/$module.ko; done
/busybox mount -t virtiofs share /mnt && echo hello >/mnt/from-guest
/busybox poweroff -f
END
    (cd initramfs && find . | cpio --quiet -o -H newc) >initrd
}

# prepare_command PAGE COMMAND
prepare_command() {
    local steps=
    case "$1 $2" in
    'docs/reference/commands.md plyfs '@(unmount|status)*) steps='plyfs mount --lower base --upper changes merged' ;;
    'docs/reference/options.md plyfs mount -o'*) unmount_all ;;
    *'--image python'*) steps='plyfs image import oci:/run/share/oci:python python' ;;
    *'plyfs-faults '*) steps='rm -rf new && mkdir new' ;;
    *' qemu-system-x86_64 '*) prepare_guest ;;
    *' cp '*/vms/one/*) steps='plyfs vm-disk --image debian /vms/one' ;;
    'docs/reference/changes.md plyfs diff merged')
        steps='mkdir -p base/{gone,src} && echo 1 | tee base/{gone/file,src/main.c,tool} && seq 99 >base/old
            plyfs mount --lower base --upper changes merged && cd merged
            echo 2 | tee added src/main.c && rm -r gone && mv old new && chmod +x tool'
        ;;
    esac
    as_user bash -ec "$steps"
}

# succeeded COMMAND STATUS
succeeded() {
    case $1 in
    'plyfs-faults kill-at '*) (($2 == 137)) ;;
    'plyfs-faults fail-at '*) grep -q 'stopped call' /tmp/output ;;
    qemu-system-*) [[ $2 == 0 && -s changes/from-guest ]] ;;
    *) (($2 == 0)) ;;
    esac
}
