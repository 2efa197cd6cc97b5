# shellcheck shell=bash
# Container stores, each in a home of its own and set up as a user would: in storage.conf.

# use_store NAME DRIVER [LINE]: later podman and buildah commands use this store, which may exist.
# DRIVER is vfs, native, plyfs, fuse-overlayfs-1 or fuse-overlayfs-2. LINE goes to the overlay options.
use_store() {
    local driver=overlay program='' root_type
    export HOME=/tmp/stores/$1 XDG_RUNTIME_DIR=/tmp/stores/$1/run
    case $2 in
    vfs) driver=vfs root_type=$(findmnt --noheadings --output FSTYPE --target /tmp | tail -n 1) ;;
    native) root_type=overlay ;;
    plyfs) program=/tmp/bin/plyfs root_type=fuse.plyfs ;;
    fuse-overlayfs-1) program=/usr/bin/fuse-overlayfs root_type=fuse.fuse-overlayfs ;;
    fuse-overlayfs-2) program=/tmp/fixtures/bin/fuse-overlayfs root_type=fuse ;;
    *) echo "no driver is called '$2'" >&2 && return 1 ;;
    esac
    mkdir -p "$HOME"/{.config/containers,media} "$XDG_RUNTIME_DIR"
    echo "$root_type" >"$HOME/media/root-type"
    # shellcheck disable=SC2034 # for the callers
    volumes=(--volume /tmp/inside:/mnt:ro --volume "$HOME/media:/media:ro")
    chmod 700 "$XDG_RUNTIME_DIR"
    cat >"$HOME/.config/containers/storage.conf" <<END
[storage]
driver = "$driver"
[storage.options.overlay]
mount_program = "$program"
${3-}
END
    cat >"$HOME/.config/containers/containers.conf" <<END
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
netns = "none"
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
END
}

# load_image debian|python: from the fixtures, unless the store has it.
load_image() {
    if podman image exists "$1"; then return; fi
    case $1 in
    debian) podman import --quiet /tmp/fixtures/debian.tar debian >/dev/null ;;
    python) podman tag "$(podman pull --quiet oci:/tmp/fixtures/oci:python)" python ;;
    esac
}
