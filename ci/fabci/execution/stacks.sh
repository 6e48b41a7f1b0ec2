# Usage: sh stacks.sh PID...
#
# Prints the stacks of all threads of the processes, each under the heading "Process PID: COMMAND".
# It writes to the working directory.
#
# All the processes are suspended first, so that the stacks show one moment. They stay suspended,
# or are dead: the caller has to end them.
export DEBUGINFOD_URLS= LC_ALL=C
unset LD_PRELOAD

field() { sed -n "s/^$2:[[:space:]]*//p" "/proc/$1/status" 2>/dev/null; }

is_alive() { case $(field "$1" State) in "" | Z* | X*) false ;; esac; }

backtrace() {
    timeout -s KILL 60 gdb -batch -nx -iex 'set auto-load python-scripts off' \
        -ex 'set width 0' -ex 'thread apply all bt 60' "$@" </dev/null 2>&1
}

has_frames() { grep -qsE '^(#0 |.* at 0x[0-9A-F]+: )' "$1"; }

# Suspending a thread changes this, so it is read beforehand.
kernel_view() {
    for thread in "/proc/$1/task/"*; do
        read -r stat <"$thread/stat" || continue
        state=${stat##*) } place=
        read -r place <"$thread/wchan"
        echo "LWP ${thread##*/}: state ${state%% *}, waiting in ${place#0}"
    done 2>/dev/null | sed 's/, waiting in $//'
}

attach() {
    case $(readlink "/proc/$1/exe") in
    */sh | */dash | */bash | */timeout) # its children show what it waits for
        if grep -qs . "/proc/$1/task/$1/children"; then
            echo "It waits for the processes that it has started." >"$1.done"
            return
        fi
        ;;
    */valgrind/*-linux) # gdb would show valgrind's own stacks, and vgdb needs it running
        pipes=$(sed -n "s|^[^/]*\(/.*\)-shared-mem-vgdb-$1-.*|\1|p" "/proc/$1/maps")
        kill -CONT "$1"
        timeout -s KILL 20 vgdb "--pid=$1" "--vgdb-prefix=$pipes" v.info scheduler 2>&1 </dev/null |
            sed -n '/^Thread /,$p' >"$1.done"
        kill -STOP "$1"
        has_frames "$1.done" || echo "vgdb got no answer. See valgrind's last words in the log." >"$1.done"
        return
        ;;
    esac
    backtrace -p "$1" >"$1.gdb"
    has_frames "$1.gdb" && sed -n '/^Thread [0-9]/,$p' "$1.gdb" >"$1.done"
}

# gdb may not attach under Yama, in some containers, or to a process that strace has. A core file
# has the same stacks.
dump_core() (
    pid=$1 results=$PWD
    read -r pattern </proc/sys/kernel/core_pattern
    case $pattern in "" | "|"* | @*) exit ;; esac
    grep -q '^Max core file size  *0 ' "/proc/$pid/limits" && exit
    program=$(readlink "/proc/$pid/exe") && cd -P "/proc/$pid/cwd" || exit
    [ ! -e "$pattern" ] || exit # it would be overwritten
    echo 0x11 >"/proc/$pid/coredump_filter" # leave out shared memory
    tracer=$(field "$pid" TracerPid)
    # Not SIGQUIT, which is ignored by all that a script starts in the background.
    kill -XCPU "$pid" && kill -CONT "$pid" ${tracer#0} || exit
    naps=0
    while is_alive "$pid" && [ $((naps += 1)) -lt 1200 ]; do
        [ $naps -lt 40 ] || [ "$(field "$pid" CoreDumping)" = 1 ] || break # it handles SIGXCPU
        sleep 0.05
    done
    IFS=
    for core in $(echo "$pattern" | sed "s/%p/$pid/g; s/%./*/g")*; do
        [ -f "$core" ] && ! [ "$results/$pid.kernel" -nt "$core" ] || continue
        backtrace "$program" "$core" >"$results/$pid.core"
        grep -qE "LWP $pid([^0-9]|\$)" "$results/$pid.core" || continue
        sed -n '/^Thread [0-9]/,$p' "$results/$pid.core" >"$results/$pid.done"
        rm -f "$core"
        exit
    done
)

for pid; do
    kernel_view "$pid" >"$pid.kernel"
done
kill -STOP "$@" 2>/dev/null
count=0
for pid; do
    timeout -s KILL 5 cat "/proc/$pid/cmdline" 2>/dev/null | tr '\0\n' '  ' >"$pid.command"
    attach "$pid" 2>/dev/null &
    [ $(((count += 1) % 8)) != 0 ] || wait
done
wait
for pid; do
    [ -s "$pid.kernel" ] || continue # it had ended
    echo "Process $pid: $(cat "$pid.command")"
    if [ ! -s "$pid.done" ] && command -v gdb >/dev/null; then
        dump_core "$pid" 2>/dev/null
    fi
    if [ -s "$pid.done" ]; then
        cat "$pid.done"
        continue
    elif command -v gdb >/dev/null; then
        echo "No stacks: gdb could not attach, and there is no core file. It needs" \
            "kernel.yama.ptrace_scope=0, or a kernel.core_pattern that names a file."
    else
        echo "No stacks: gdb is not installed."
    fi
    cat "$pid.kernel"
done
