# shellcheck shell=bash
_plyfs_with_workspaces() {
    local before=" ${COMP_WORDS[*]:1:COMP_CWORD-1} "
    if [[ $2 != -* && $before != *' -- '* ]]; then
        case $before in
        *' -W ' | *' --workspace ' | *' --workspace = ' | ' workspace fork ' | ' workspace remove '*)
            mapfile -t COMPREPLY < <(compgen -W "$("$1" workspace list --quiet 2>/dev/null)" -- "$2")
            return
            ;;
        esac
    fi
    _plyfs "$@"
}
complete -F _plyfs_with_workspaces -o bashdefault -o default plyfs
