complete -c plyfs -s W -l workspace -x -a '(plyfs workspace list --quiet 2>/dev/null)'
complete -c plyfs -n '__fish_seen_subcommand_from workspace; and __fish_seen_subcommand_from fork remove' -f -a '(plyfs workspace list --quiet 2>/dev/null)'
