# shellcheck shell=dash
# The guest's side of bench/vm. Each line of /guest/contenders is a name and a command that mounts
# it on /mnt. Prints: CONTENDER WORKLOAD PASS MILLISECONDS [REQUEST=COUNT...]

tracing=/sys/kernel/tracing
mount -t tracefs tracefs $tracing
echo 8192 >$tracing/buffer_size_kb
echo nocontext-info >$tracing/trace_options
echo 1 >$tracing/events/fuse/fuse_request_send/enable

python() {
    chroot /mnt /usr/bin/python3 -c 'import argparse, json, pathlib'
}

scan() {
    du -s /mnt/usr/lib
}

read_files() {
    cat /mnt/usr/lib/python3*/[a-r]*.py
}

create() {
    mkdir /mnt/made
    for file in $(seq 200); do
        echo "$file" >"/mnt/made/$file"
    done
    sync -f /mnt
}

centiseconds() {
    read -r now _ </proc/uptime
    now=$((${now%.*} * 100 + 1${now#*.} - 100))
}

# disk_requests [EARLIER]: prints what the disks have served, or by kind what they have since then.
disk_requests() {
    cat /sys/block/vd*/stat | awk -v before="$*" '
        { n[1] += $1; n[2] += $5; n[3] += $16 }
        END {
            if (!split(before, old)) { print n[1], n[2], n[3]; exit }
            split("READ WRITE FLUSH", kind)
            for (k in n) if (n[k] > old[k]) printf "DISK_%s=%d ", kind[k], n[k] - old[k]
        }'
}

# measure WORKLOAD PASS
measure() {
    : >$tracing/trace
    served=$(disk_requests)
    centiseconds
    started=$now
    "$1" >/dev/null
    centiseconds
    grep -qx 'overrun: 0' $tracing/per_cpu/cpu0/stats
    echo "$contender ${1%_*} $2 $(((now - started) * 10))" "$(disk_requests "$served")" \
        "$(awk -F 'FUSE_|[)]' '/FUSE_/ { n[$2]++ } END { for (r in n) printf "%s=%d ", r, n[r] }' $tracing/trace)"
}

while read -r contender attach; do
    for workload in python scan read_files create; do
        # Mounting afresh empties the guest's caches. The host's stay warm.
        eval "$attach"
        measure $workload cold
        if [ $workload != create ]; then
            measure $workload second
            measure $workload warm
        fi
        umount /mnt
    done
done </guest/contenders
