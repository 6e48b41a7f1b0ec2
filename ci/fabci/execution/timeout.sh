#!/bin/sh
# Usage: timeout SECONDS COMMAND [ARGUMENT]...
#
# Stands in for timeout in a runner that ends its own tests, one test at a time. When the time is
# over, it prints the stacks of all commands that run under it, and then has timeout end this one.
here=${0%/*} limit=$1
PATH=${PATH#"$here":}
case $limit in "" | *[!0-9]*) exec timeout "$@" ;; esac
shift
(
    timeout "$limit" tail --pid=$$ -s 0.2 -f /dev/null >/dev/null 2>&1
    [ $? = 124 ] || exit
    exec 9>"$here/stacks.lock" && flock 9 && kill -0 $$ 2>/dev/null || exit
    pids=$(grep -lsFxz "UNDER_TIMEOUT=$here" /proc/[0-9]*/environ | cut -d/ -f3 | sort -rn)
    cd "$(mktemp -d "$here/stacks.XXXXXX")" && sh "$STACKS_SCRIPT" $pids
    kill -ALRM $$ # for timeout, the end of its own timer
    kill -CONT $pids 2>/dev/null
) </dev/null &
exec timeout 0 env "UNDER_TIMEOUT=$here" "$@"
