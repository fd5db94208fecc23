# shellcheck shell=bash
# Sets up the guest's compute node, its Slurm and its file systems. A check calls these as root.

# make_node NAME: sets `node` to a process with its own name, boot id and mounts, so that sortie takes it for
# another machine.
make_node() {
    cat /proc/sys/kernel/random/uuid >"/run/etc/boot_id.$1"
    unshare --mount --uts bash -c "hostname $1 && mount --bind /run/etc/boot_id.$1 /proc/sys/kernel/random/boot_id
        echo \$\$ >/run/node-is-up && exec sleep infinity" &
    disown
    node=$(</run/node-is-up)
    mkdir "/run/spool/$1"
    names+=("$1")
    nodes+=("$node")
}
mkfifo /run/node-is-up
make_node nid1

on_node() { nsenter --target "$node" --mount --uts env --chdir="$PWD" -- "$@"; }

# add_gpu BUS DOMAIN CORES: an entry that gives only a NUMA domain, as those of LUMI do, and a device
# file for the cgroup to allow and deny. The CPUs in SORTIE_SYSFS are the kernel's own.
add_gpu() {
    local folder=/run/sys/bus/pci/devices/0000:$1:00.0 minor=$((128 + gpus++))
    export SORTIE_SYSFS=/run/sys
    ln -sfn /sys/devices /run/sys/devices
    mkdir -p "$folder/drm/renderD$minor"
    echo 0x038000 >"$folder/class"
    echo 0x1002 >"$folder/vendor"
    cat "/sys/devices/system/node/node$2/cpulist" >"$folder/local_cpulist"
    mknod --mode=666 "/dev/dri/renderD$minor" c 226 "$minor"
    echo "Name=gpu Type=mi250 File=/dev/dri/renderD$minor Cores=$3 Flags=amd_gpu_env" >>/run/etc/gres.conf
}
gpus=0

mount_cgroups_v1() {
    on_node mount -t tmpfs cgroup /sys/fs/cgroup
    for controller in cpuset devices freezer memory; do
        on_node mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    done
    on_node mount --mkdir -t cgroup -o cpu,cpuacct cgroup /sys/fs/cgroup/cpu,cpuacct
    on_node ln -s cpu,cpuacct /sys/fs/cgroup/cpuacct
}

# This does what systemd would do for slurmd's unit. Slurm 22.05 overlooks the last controller in the list.
mount_cgroups_v2() {
    on_node mount -t cgroup2 cgroup /sys/fs/cgroup
    on_node mkdir -p /sys/fs/cgroup/system.slice/slurmd.service
    on_node tee /sys/fs/cgroup/{,system.slice/}cgroup.subtree_control <<<'+cpuset +cpu +memory +pids' >/dev/null
    echo "$BASHPID" >"/proc/$node/root/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs"
}

node_is_idle() { [[ $(sinfo --noheader --partition=shared --format=%t) == idle ]]; }

# start_slurm v1|v2 HARDWARE [LINE...]: with those cgroups, and those lines in slurm.conf.
start_slurm() {
    local at node
    for at in "${!names[@]}"; do echo "NodeName=${names[at]} Port=$((6820 + at)) $2"; done |
        cat /mnt/slurm.conf - <(printf '%s\n' "${@:3}") >"$SLURM_CONF"
    echo "CgroupPlugin=cgroup/$1" | cat - /mnt/cgroup.conf >/run/etc/cgroup.conf
    slurmctld -i
    for node in "${nodes[@]}"; do ("mount_cgroups_$1" && on_node slurmd); done
    await node_is_idle
    srun true || exit
}

# Starts a database, for a Slurm that is then given the lines in `accounting`.
start_database() {
    local options=(--no-defaults --datadir=/run/database --user=root --innodb-log-file-size=8M)
    mariadb-install-db "${options[@]}" --skip-test-db &>/run/mariadb.log
    mariadbd "${options[@]}" --skip-grant-tables --socket=/run/mariadb.socket &>/run/mariadb.log &
    disown
    await mariadb-admin --no-defaults --socket=/run/mariadb.socket ping
    printf '%s\n' AuthType=auth/none DbdHost=localhost StorageType=accounting_storage/mysql \
        StorageHost=127.0.0.1 StorageUser=root LogFile=/run/slurmdbd.log >/run/etc/slurmdbd.conf
    chmod 600 /run/etc/slurmdbd.conf
    slurmdbd
    await grep -q 'slurmdbd version .* started' /run/slurmdbd.log
}
# shellcheck disable=SC2034 # the checks use it
accounting=(AccountingStorageType=accounting_storage/slurmdbd JobAcctGatherType=jobacct_gather/cgroup)

load_modules() { modprobe --dirname /run/tools --all "$@"; }

# Mounts ext4 with quotas on /run/disk.
make_disk() {
    load_modules crc32c_generic ext4 quota_v2
    modprobe --dirname /run/tools brd rd_nr=1 rd_size=$((300 << 10))
    mkfs.ext4 -q -E nodiscard -b 4096 -O quota /dev/ram0
    mount --mkdir -o usrquota /dev/ram0 /run/disk
}

home_on_disk() {
    make_disk
    mount --bind /run/disk /home
    on_node mount /dev/ram0 /home
}

# The login node and the compute node are two clients, each with its own caches.
home_on_nfs() {
    local -x LD_LIBRARY_PATH=/run/tools/usr/lib/x86_64-linux-gnu
    local how=vers=4.2,nosharecache,clientaddr=127.0.0.1
    make_disk
    load_modules md5 nfsd nfsv4
    mkdir -p /var/lib/nfs/v4recovery /run/rpcbind
    touch /var/lib/nfs/{etab,rmtab}
    mount -t nfsd nfsd /proc/fs/nfsd
    rpcbind
    exportfs -i -o rw,no_root_squash,no_subtree_check,fsid=0 127.0.0.0/8:/run/disk
    rpc.mountd
    rpc.nfsd --grace-time 10 4
    mount -i -t nfs -o "$how,addr=127.0.0.1" 127.0.0.1:/ /home
    on_node mount -i -t nfs -o "$how,addr=127.0.0.2" 127.0.0.2:/ /home
}
