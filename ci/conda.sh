# shellcheck shell=bash
# Programs that Debian lacks.

# from_conda FOLDER PACKAGE OTHER-WAY: puts the programs of conda-forge's package on the PATH.
from_conda() {
    if [[ ! -d $1/bin ]]; then
        command -v micromamba >/dev/null || { echo "$0: $2 is missing; run: $3" >&2 && exit 1; }
        micromamba create --quiet --yes --prefix "$1" --channel conda-forge "$2"
    fi
    PATH=$1/bin:$PATH
}
