# The first process of an RDMA guest. It runs under busybox in the initramfs, and then again, with
# the argument "system", from the guest's disk. The kernel passes on $number, the N of the host hN.
#
# The second disk is a tar archive of the lab's files. The three network cards are, in order, the
# one that ssh comes in through, the hosts' ordinary network and the RDMA fabric.

set -e
trap 'echo "the guest has stopped"; /busybox poweroff -f' EXIT

if [ "$1" != system ]; then
    /busybox mkdir -p /dev /disk
    /busybox mount -t devtmpfs none /dev
    for module in /modules/*; do
        # A checksum module refuses to load if the kernel has a better implementation already.
        /busybox insmod "$module" || echo "$module was not loaded"
    done
    until [ -b /dev/vda ] && [ -b /dev/vdb ]; do /busybox sleep 0.01; done
    /busybox mount -t ext4 -o noatime,nobarrier,noinit_itable /dev/vda /disk
    /busybox cp /busybox /init /disk
    /busybox mount --move /dev /disk/dev
    exec /busybox switch_root /disk /busybox sh /init system
fi

export PATH=/usr/sbin:/usr/bin
mkdir -p /dev/pts /dev/shm /run/sshd
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devpts none /dev/pts
mount -t tmpfs none /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
tar -xmf /dev/vdb -C /
hostname "h$number"

# In busybox's shell, a bare `ip` would be busybox's own.
/usr/bin/ip -batch "/etc/fabci/h$number.links"
rdma link add rxe0 type rxe netdev eth1

# Soft-RoCE grants completion queues until memory runs out, and the kernel then kills processes.
# fi_cq_test opens as many as it can, so the device gets a limit, as hardware has.
mount -t cgroup2 none /sys/fs/cgroup
echo +rdma >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/all
echo "rxe0 hca_object=2048" >/sys/fs/cgroup/all/rdma.max
echo $$ >/sys/fs/cgroup/all/cgroup.procs

# The memory that RDMA registers counts as locked.
ulimit -l unlimited
ulimit -n 65536
/usr/sbin/sshd -D -E /var/log/sshd.log -f "/etc/fabci/h$number.sshd_config" &
until [ -s /run/sshd.pid ] && grep -q ACTIVE /sys/class/infiniband/rxe0/ports/1/state; do
    kill -0 $! || { cat /var/log/sshd.log; exit 1; }
    sleep 0.02
done
echo "the guest is ready"
wait $!
