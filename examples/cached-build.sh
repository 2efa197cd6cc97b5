#!/bin/bash
# A layered build that skips each step it has run before. The steps come on stdin, one shell
# command a line, and the last image's name goes to stdout. A line that ends in a backslash goes on
# in the next. Empty lines and comments are skipped.
#
# Usage: printf '%s\n' 'apt-get update' 'apt-get install -y make' | cached-build.sh debian
set -euo pipefail
if (($# != 1)); then
    echo "usage: ${0##*/} IMAGE <STEPS" >&2
    exit 2
fi
image=$1

# Prints nothing if there is no such image.
id_of() {
    plyfs image list --json | jq --raw-output --arg name "${1%:latest}" '.[] | select(.name == $name).id'
}

id=$(id_of "$image")
if [[ ! $id ]]; then
    echo "there is no image '$image'; see \`plyfs image list\`" >&2
    exit 1
fi

build() {
    # A step's result is named after all that it depends on.
    local result
    result=cache/$(printf '%s\n' "$id" "$1" | sha256sum | cut -c 1-32)
    id=$(id_of "$result")
    if [[ $id ]]; then
        echo "cached: $1" >&2
    else
        echo "running: $1" >&2
        plyfs run --image "$image" --commit "$result" -- sh -c "$1" </dev/null >&2
        id=$(id_of "$result")
    fi
    image=$result
}

step='' skipped='^[[:space:]]*(#|$)' continued='(^|[^\])(\\\\)*\\$'
# The last line may lack its newline.
while IFS= read -r line || [[ $line ]]; do
    # Editors on Windows add these.
    line=${line#$'\xef\xbb\xbf'} && line=${line%$'\r'}
    if [[ $line =~ $skipped ]]; then
        continue
    elif [[ $line =~ $continued ]]; then
        step+=$line$'\n'
    else
        build "$step$line"
        step=''
    fi
done
[[ ! $step ]] || build "$step"
echo "$image"
