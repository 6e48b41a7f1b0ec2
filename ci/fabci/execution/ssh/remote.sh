# fabci's side of an SSH host. It is sent to `sh` with each session, and never installed.
#
# Standard output is a command's own. Standard error carries fabci's lines, which start with
# $_token. Standard input carries requests, one line of shell each, and its end means that fabci
# is gone. Nothing here looks at the name of a process.

_say() { printf '\n%s %s\n' "$_token" "$*" >&2; }

_serve() { while IFS= read -r _line; do eval "$_line"; done; }

_clock() { # in hundredths of a second
    read -r _now _rest </proc/uptime
    _now=$((${_now%.*} * 100 + 1${_now#*.} - 100))
}

# Prints PID:START for each process that is in $1, has $_marker in its environment, is $_leader,
# or has one of those as its parent or as the leader of its session.
_members() {
    cat /proc/[0-9]*/stat 2>/dev/null | awk -v known=" $1 " -v marker="$_marker" \
        -v since="$_since" -v leader="$_leader" -v own="$_own" '
        {
            pid = $1; sub(/^.*\) /, "")
            if (pid !~ /^[0-9]+$/ || NF < 20 || $20 + 0 < since + 0) next
            if ($1 ~ /[ZX]/ && $18 <= 1) next
            leads = pid == leader && $20 == since
            if ($4 == own && !leads) next
            start[pid] = $20; parent[pid] = $2; session[pid] = $4
            if (leads || $4 == leader || index(known, " " pid ":" $20 " ")) found[pid] = 1
            else files = files " /proc/" pid "/environ"
        }
        END {
            grep = "grep -lsF " marker files
            if (files) while ((grep | getline file) > 0) { split(file, at, "/"); found[at[3]] = 1 }
            do {
                more = 0
                for (pid in start)
                    if (!(pid in found) && (parent[pid] in found || session[pid] in found))
                        found[pid] = more = 1
            } while (more)
            for (pid in found) printf "%s:%s ", pid, start[pid]
        }'
}

# Sends TERM, and KILL after $1 hundredths of a second. Leaves the survivors in $_alive.
# With $_shm_notes, it also removes the shared memory that the processes have made.
_end() {
    trap '' TERM
    _clock
    _began=$_now _told= _nap=0.005 _noted=
    while _alive=$(_members "$_told") && [ -n "$_alive" ] && [ $((_now - _began)) -lt 1300 ]; do
        _is_late=$((_now - _began >= $1))
        if [ -n "$_shm_notes" ] && [ "$_noted" != $_is_late ]; then
            _note_shm $(echo "$_alive" | awk '{ gsub(/:[0-9]*/, ""); print }')
            _noted=$_is_late _began=$((_began - _now))
            _clock
            _began=$((_began + _now)) # the processes get all of their time
        fi
        for _one in $_alive; do
            if [ $_is_late = 1 ]; then
                kill -KILL "${_one%:*}"
            else
                case " $_told" in
                *" $_one "*) ;;
                *) kill -TERM "${_one%:*}" && kill -CONT "${_one%:*}" ;;
                esac
            fi
        done 2>/dev/null
        sleep $_nap 2>/dev/null || sleep 1
        _told=$_alive _nap=0.05
        _clock
    done
    [ -z "$_shm_notes" ] || _remove_shm
}

# The sockets whose own port matches $1, in hexadecimal.
_net() {
    grep -hsE "^ *[0-9]+: [0-9A-F]+:($1) " /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6
}

# The next two are polled while a server starts, and take their time from it. Finding the members
# is the costly part, so each first checks that anybody has what is asked for.

# The addresses with such a port on which the members listen (TCP) or are bound (UDP).
_sockets() {
    _open=$(_net "$1")
    [ -n "$_open" ] || return 0
    _fds=
    for _one in $(_members); do _fds="$_fds /proc/${_one%:*}/fd"; done
    [ -z "$_fds" ] || { ls -ln $_fds 2>/dev/null; echo "$_open"; } | awk '
        /socket:\[/ { gsub(/[^0-9]/, "", $NF); own[$NF] = 1; next }
        ($4 == "0A" || $4 == "07") && $10 in own { printf "%s ", $2 }'
}

# The members' RDMA resources of the given kinds. Their owners are the threads that made them.
_rdma_resources() {
    for _kind; do
        case $(_show_rdma "$_kind") in
        *"state LISTEN"*" pid "* | *"state RTS"*" pid "*) ;;
        *) continue ;;
        esac
        _owners=$_leader
        for _one in $(_members); do
            for _thread in "/proc/${_one%:*}/task/"*; do
                [ ! -d "$_thread" ] || _owners=$_owners,${_thread##*/}
            done
        done
        _show_rdma "$_kind" pid "$_owners"
    done
}

_show_rdma() { PATH=$PATH:/usr/sbin:/sbin rdma resource show "$@" 2>/dev/null; }

# Runs a command, and ends all that it started when told to, or when standard input ends.
# A pipeline, because a shell has its background jobs ignore SIGINT and SIGQUIT.
_supervise() {
    _setsid=$(command -v setsid) _shm_before=$(_list_shm)
    exec 3<&0 4>&1
    { (_launch "$@"); _say status $?; } | _watch 4>&-
}

_launch() {
    _prepare || exit
    case $_program in
    */*) [ -f "$_program" ] && [ -x "$_program" ] ;;
    *) PATH=${_path:-$PATH} command -v -- "$_program" >/dev/null ;;
    esac || { echo "No such executable file" >&2; exit 127; }
    read -r _stat </proc/self/stat
    _say started "${_stat%% *}"
    read -r _go <&3 || exit # fabci has taken what the login printed out of the log
    echo "$_stat"
    set -- ${_setsid:+"$_setsid"} "$@"
    exec </dev/null >&4 2>&1 3<&- 4>&-
    _export # last, since the command's variables may have any name
    exec "$@"
}

_watch() {
    read -r _stat || exit
    set -- ${_stat##*) }
    _leader=${_stat%% *} _since=${20} _own=${_setsid:+$4}
    trap '' PIPE HUP
    trap '_end 300; exit' TERM
    _serve <&3
    _end 300
}

# Holds the run's directory. Ends the run's processes when standard input ends, or when no
# request has come for $1 seconds: a link that is cut gives no end of file.
_keep() {
    for _tool in awk cat grep ls mkdir rm sleep uname; do
        command -v $_tool >/dev/null || { echo "it has no $_tool" >&2; exit 1; }
    done
    read -r _stat </proc/self/stat || { echo "it has no /proc" >&2; exit 1; }
    _silence=$1
    set -- ${_stat##*) }
    _since=${20}
    trap '' PIPE HUP
    mkdir -m 700 "$_directory" 2>/dev/null || [ -O "$_directory" ] ||
        { echo "cannot create $_directory" >&2; exit 1; }
    true >"$_directory/host.$_number"
    _beat
    while env "${_marker}timer." sleep "$_silence"; do
        rm "$_directory/beat.$_number" || { _sweep; kill -KILL $$; exit; }
    done </dev/null >/dev/null 2>&1 &
    _timer=$!
    _say started $$
    _serve
    kill $_timer
    _sweep
}

_beat() { true 2>/dev/null >"$_directory/beat.$_number"; }

_session_shells() { grep -lsF "${_marker}shell." /proc/[0-9]*/environ; }

# Has each session end its own command, as only it can tell which shared memory is the command's.
_end_sessions() {
    _shells=$(_session_shells)
    [ -n "$_shells" ] || return 0
    kill -TERM $(echo "$_shells" | awk -F/ '{ print $3 }') 2>/dev/null
    _clock
    _began=$_now
    while [ -n "$(_session_shells)" ] && [ $((_now - _began)) -lt 400 ]; do
        sleep 0.02 2>/dev/null || sleep 1
        _clock
    done
}

_sweep() {
    _end_sessions
    _end 300
    (_shm_notes=$_directory/shm.$_number; _remove_shm)
    for _note in "$_directory/glob.$_number."*; do _remove_noted "$_note"; done
    rm -f "$_directory/host.$_number"
    set -- "$_directory"/host.* # of hosts that share the directory, the last removes it
    [ -e "$1" ] || { chmod -R u+rwX "$_directory"; rm -rf "$_directory"; } 2>/dev/null
    [ -z "$_alive" ] && _say clean
}

_remove_noted() { [ -f "$1" ] && read -r _glob <"$1" && rm -f $_glob "$1"; }

_facts() {
    _os=$(. /etc/os-release 2>/dev/null && echo "$ID" "$VERSION_ID")
    read -r _boot </proc/sys/kernel/random/boot_id
    _cpus=$(awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
    _ns=$(ls -ln /proc/self/ns/net 2>/dev/null)
    set -- /sys/class/infiniband/*
    _rdma=$([ -e "$1" ] && _show_rdma cm_id >/dev/null && echo yes)
    set -- $SSH_CONNECTION
    echo "$(uname -n)|$(uname -m) ${_os:-Linux} $(getconf GNU_LIBC_VERSION 2>/dev/null)|$_boot" \
        "|${_ns##* }|$_cpus|$3|$(id -u)|$(command -v taskset)|$_rdma"
}
