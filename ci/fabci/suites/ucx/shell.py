"""Shell code for the tests whose processes cannot be the separate sides of a test."""

_AWAIT_LISTENER = """
await_listener() {
    until grep -qs ":$(printf %04X "$2") [0:]* 0A " /proc/net/tcp /proc/net/tcp6; do
        kill -0 "$1" 2>/dev/null || { echo "$3 ended before it was ready"; exit 1; }
        sleep 0.02
    done
}
trap 'kill -9 $started 2>/dev/null' EXIT
"""

SERVER_AND_CLIENT = f"""{_AWAIT_LISTENER}
port=$1; shift
"$@" -p "$port" & started=$!
await_listener $started "$port" "the server"
"$@" -p "$port" 127.0.0.1 || exit
wait $started; status=$?; started=; exit $status
"""
"""Takes a port and a command of ucx_perftest. Both sides share the namespaces of the shell."""

WITH_TWO_DAEMONS = f"""{_AWAIT_LISTENER}
daemon=$1 first=$2 second=$3; shift 3
for port in "$first" "$second"; do
    UCX_TLS=^cuda UCX_RNDV_THRESH=0 UCX_RNDV_SCHEME=put_zcopy "$daemon" -p "$port" &
    started="$started $!"
    await_listener $! "$port" "a daemon"
done
"$@" || exit
kill $started
for pid in $started; do wait $pid || {{ echo "a daemon ended with status $?"; exit 1; }}; done
started=
"""
"""Takes ucx_perftest_daemon, a port for each of two daemons, and the command that needs them.

The daemons can only send by zero-copy rendezvous, and cannot invalidate CUDA's keys.
"""
