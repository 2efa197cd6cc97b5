#!/bin/bash
# A layered build that skips each step it has run before. The steps come on stdin, one shell
# command a line, and the last image's name goes to stdout.
#
# Usage: printf '%s\n' 'apt-get update' 'apt-get install -y make' | cached-build.sh debian
set -euo pipefail
image=${1:?give the name of the image to start from}

# Prints nothing if there is no such image.
id_of() {
    plyfs image list --json | jq --raw-output --arg name "${1%:latest}" '.[] | select(.name == $name).id'
}

while IFS= read -r step; do
    [[ $step ]] || continue
    # A step's result is named after all that it depends on.
    result=cache/$(printf '%s\n' "$(id_of "$image")" "$step" | sha256sum | cut -c 1-32)
    if [[ $(id_of "$result") ]]; then
        echo "cached: $step" >&2
    else
        echo "running: $step" >&2
        plyfs run --image "$image" --commit "$result" -- sh -c "$step" </dev/null >&2
    fi
    image=$result
done
echo "$image"
