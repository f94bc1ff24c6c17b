# shellcheck shell=sh
# What the .deb's scripts and the tarball's installer both do. It is pasted into each of them.

systemd_is_running() {
  [ -d /run/systemd/system ]
}

# Makes the running system notice new or removed units and device rules.
reload_system() {
  systemd_is_running || return 0
  systemctl daemon-reload
  # There may be no udev, as in a container. Older rules set a render node's group only on "add".
  if udevadm control --reload 2>/dev/null; then
    udevadm trigger --action=add --settle --subsystem-match=accel --subsystem-match=dma_heap
    udevadm trigger --action=add --settle --subsystem-match=drm --subsystem-match=misc \
      --sysname-match='renderD*' --sysname-match=rknpu
  fi
}

# Removes everything that running Ork has left behind.
purge_state() {
  rm -rf /etc/ork /run/ork /var/cache/ork /var/lib/ork
  if systemd_is_running; then
    systemctl reset-failed ork.service ork.socket 2>/dev/null || true
  fi
  # An account of that name that was there before Ork stays.
  if getent passwd ork | grep -q ':Ork daemon:'; then
    userdel ork 2>/dev/null || echo "The user ork is in use, and was not removed." >&2
    getent passwd ork >/dev/null || ! getent group ork >/dev/null || groupdel ork
  fi
}

say_how_to_start() {
  echo "Ork is installed. To use it, run 'sudo usermod -aG ork \$USER', log in again,"
  echo "and run 'ork-client doctor'."
}

say_how_to_switch_the_npu_on() {
  echo "A board's NPU stays off until it has passed one self-test: run 'ork-client selftest'."
}
