#!/bin/sh
# Shuts the instance down when it expires, which terminates it. cloud-init runs this at every boot.
# `shutdown +MINUTES` would need logind, which is not up yet, and would block logins near the end.
setsid sh <<'WATCH' >/dev/null 2>&1 &
while [ "$(date +%s)" -lt "@EXPIRES@" ]; do sleep 20; done
shutdown -h now || poweroff -f
WATCH
