#!/bin/bash
# Boots systemd as PID 1 of a throwaway copy of this machine. node.py runs it, as root, in a mount
# namespace of its own:  boot.sh outside ROOT CGROUP [SOURCE TARGET]...
# Each stage ends by running the next in more namespaces.
set -euo pipefail
stage=$1 root=$2
shift 2

# Builds the root. Whatever is written to it stays in one tmpfs.
outside() {
  echo $$ >"$1/cgroup.procs"
  shift
  mount -t tmpfs -o mode=755 root "$root"
  cd "$root"
  local dir
  for dir in usr etc var; do
    mkdir -p "$dir" ".layers/$dir"/{upper,work}
    mount -t overlay -o "lowerdir=/$dir,upperdir=.layers/$dir/upper,workdir=.layers/$dir/work" \
      overlay "$dir"
  done
  cp -P /bin /sbin /lib* .
  mkdir -p proc sys run root home dev tmp
  chmod 1777 tmp
  mount -t tmpfs -o mode=755 dev dev
  cp -a /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} dev
  while (($#)); do
    mkdir -p "./$2"
    mount --bind -o ro "$1" "./$2"
    shift 2
  done
  exec unshare --user "$0" unmapped "$root"
}

# The user namespace keeps systemd's hands off the real machine. Only its parent can map its ids.
unmapped() {
  echo "map my ids"
  read -r
  exec setpriv --pdeathsig KILL \
    unshare --mount --pid --cgroup --net --uts --ipc --fork --kill-child "$0" inside "$root"
}

inside() {
  mount --rbind "$root" "$root"
  cd "$root"
  mount -t proc proc proc
  mount --bind -o ro proc/sys proc/sys
  mount -t sysfs -o ro sysfs sys
  mount -t cgroup2 cgroup2 sys/fs/cgroup
  mount -t tmpfs -o mode=755 run run
  pivot_root . .
  umount --lazy .
  cd /
  mount --make-rshared /

  # From here on every path is the copy's. None of this machine's services start in it, and it
  # starts those of a package as an ordinary Debian does.
  rm -rf /{etc,lib}/systemd/system/*.{wants,requires} /usr/sbin/policy-rc.d /var/log/journal
  rm -f /etc/hostname /etc/hosts /etc/machine-id
  systemd-id128 new >/etc/machine-id # Without one, a first boot enables every service.
  echo "127.0.0.1 localhost node" >/etc/hosts
  hostname node
  printf '[Unit]\nWants=systemd-journald.service systemd-journald-dev-log.socket\n' \
    >/etc/systemd/system/test.target
  echo "booting"
  exec env -i container=other SYSTEMD_GENERATOR_PATH=/nonexistent \
    /lib/systemd/systemd --system --unit=test.target
}

case $stage in
  outside) outside "$@" ;;
  unmapped) unmapped ;;
  inside) inside ;;
esac
