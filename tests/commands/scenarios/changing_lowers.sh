# shellcheck shell=bash
# Layers that change under a mount may give stale results and errors, but no crash, hang or escape.

# What takes the place of an entry. The first shows that the steps work where nothing changed.
REPLACEMENTS=(itself nothing file folder pipe link-to-file link-to-folder)

# Mounts with few descriptors. LAYER has a file and a folder for each replacement.
mount_with_victims() {
    local kind
    mkdir -p outside/sub base/crowd/{1..60}/sub
    echo SECRET | tee outside/{file,SECRET,sub/file} >/dev/null
    for kind in "${REPLACEMENTS[@]}"; do
        mkdir -p "$1/$kind/dir/sub"
        echo inside | tee "$1/$kind"/{file,unread,dir/file,dir/sub/file} >/dev/null
    done
    OUTSIDE=$(state_of outside)
    touch log
    (ulimit -n 100 && PLYFS_LOG_FILE=log plyfs mount --backend fuse --lower base --upper upper merged)
    # The kernel learns the names, and keeps them.
    find merged -path merged/crowd -prune -o -size +9 -print
    cat merged/*/file >/dev/null
}

state_of() {
    find "$1" -printf '%p %y %m %s %n %T@ %C@\n' | sort
}

replace() {
    [[ $1 == itself ]] || rm -rf "$2"
    case $1 in
    file) echo other >"$2" ;;
    folder) mkdir "$2" ;;
    pipe) mkfifo "$2" ;;
    link-to-file) ln -s "$PWD/outside/file" "$2" ;;
    link-to-folder) ln -s "$PWD/outside" "$2" ;;
    esac
}

replace_victims() {
    local kind name
    for kind in "${REPLACEMENTS[@]}"; do
        for name in file unread dir; do replace "$kind" "$1/$kind/$name"; done
    done
}

evict_descriptors() {
    find merged/crowd >/dev/null
}

# Works through descriptors from before the change, so that any symlink or pipe that is opened is
# opened by the server. Each step may fail.
use() (
    set +e
    trap - ERR
    local file=/proc/self/fd/$1 unread=/proc/self/fd/$2 dir=/proc/self/fd/$3
    cat "$file" "$unread" "$dir"/{file,SECRET,sub/file}
    ls "$dir/" "$dir/sub"
    chmod 600 "$unread" "$dir/file"
    touch "$file" "$dir/" "$dir/new"
    echo more | tee -a "$file" "$unread" "$dir/sub/file"
    truncate -s 1 "$unread"
    ln "$dir/file" "$dir/link"
    mv "$dir/sub" "$dir/moved"
    cat "$file" "$unread" "$dir"/{file,moved/file}
    rm -rf "$dir"/{file,SECRET,moved}
    true
)

# survives LAYER STEP: STEP runs between the change and the use.
survives() {
    local kind file unread dir held=() descriptors below
    mount_with_victims "$1"
    for kind in "${REPLACEMENTS[@]}"; do
        exec {file}<"merged/$kind/file" {unread}<"merged/$kind/unread" {dir}<"merged/$kind/dir"
        held+=("$file $unread $dir")
    done
    replace_victims "$1"
    below=$(state_of base)
    "$2"
    for descriptors in "${held[@]}"; do
        read -r file unread dir <<<"$descriptors"
        use "$file" "$unread" "$dir" >>seen 2>>errors
    done
    for kind in "${REPLACEMENTS[@]}"; do
        mv "merged/$kind" "merged/$kind.moved" 2>>errors || true
        rm -rf "merged/$kind"{,.moved} 2>>errors || true
    done
    contains "$(<seen)" inside
    exits 1 grep -r SECRET seen upper
    same "$(state_of outside)" "$OUTSIDE"
    same "$(state_of base)" "$below"
    echo alive >>merged/both
    same "$(<merged/both)" $'base\nalive'
    exits 1 grep -i panic log
}

test_lower_entries_are_replaced() { # as root userns user
    survives base true
}

test_lower_entries_are_replaced_while_closed() { # as root userns user
    survives base evict_descriptors
}

test_upper_entries_are_replaced() { # as root userns user
    survives upper true
}

test_upper_entries_are_replaced_while_closed() { # as root userns user
    survives upper evict_descriptors
}

test_whole_layers_are_deleted() { # as root userns user
    mount_with_victims base
    rm -rf base/* upper
    evict_descriptors 2>errors || true
    exits 1 touch merged/new
    plyfs unmount merged
}
