# Finds and removes the shared memory of processes that fabci stops, here and on SSH hosts.
#
# An object is named fINODE if it is a file in /dev/shm, and sID if it is a System V segment.
#
#   $_shm_before  Lines that start with the names of the objects that are older than the command.
#   $_shm_notes   A directory that has an empty file for each object that is to be removed.
#   $_shm_run     What the processes of this run have in their environment.

# Prints "fINODE FILE" and "sID CREATOR ATTACHMENTS".
_list_shm() {
    LC_ALL=C ls -Aiq /dev/shm 2>/dev/null | awk '
        FILENAME != "/proc/sysvipc/shm" { sub(/^ */, ""); print "f" $0; next }
        FNR > 1 { print "s" $2, $5, $7 }' - /proc/sysvipc/shm 2>/dev/null
}

# Prints "uses fINODE PID WRITES" for each mapping and each descriptor of a file in /dev/shm.
_shm_users() {
    {
        _list_shm
        grep -sH ' /dev/shm/' /proc/[0-9]*/maps
        LC_ALL=C QUOTING_STYLE=literal ls -lnq /proc/[0-9]*/fd 2>/dev/null
    } | awk '
        /^f[0-9]+ / { object[substr($0, length($1) + 2)] = $1; next }
        /^\/proc\// { split($1, at, "/"); pid = at[3] }
        at[4] ~ /^maps:/ { print "uses", "f" $5, pid, ($2 ~ /^rw.s/); at[4] = ""; next }
        (n = index($0, " -> /dev/shm/")) && (file = substr($0, n + 13)) in object {
            print "uses", object[file], pid, ($1 ~ /^lrw/)
        }'
}

# Notes what the processes with the given pids have made. They must still be alive.
#
# The kernel records who made a segment, but not who made a file. So a file is theirs if it is newer
# than the command, one of them has it open for reading and writing, and nobody outside the run has.
_note_shm() {
    _fresh=$({ printf '%s\n' "$_shm_before" -; _list_shm; } |
        awk '$1 == "-" { now = 1; next } !now { old[$1] = 1 } !($1 in old)')
    [ -n "$_fresh" ] || return 0
    _here=
    for _pid; do # in another /dev/shm, the same inode is another file
        [ "/proc/$_pid/root/dev/shm" -ef /dev/shm ] && _here="$_here $_pid"
    done
    _made=$({ printf '%s\n' "$_fresh"; grep -lsF "$_shm_run" /proc/[0-9]*/environ; _shm_users; } |
        awk -v own=" $* " -v here="$_here " '
            /^s/ && index(own, " " $2 " ") { print $1 }
            /^f/ { fresh[$1] = 1 }
            /^\/proc\// { split($1, at, "/"); of_the_run[at[3]] = 1 }
            /^uses / && $2 in fresh {
                if ($4 && index(here, " " $3 " ")) written[$2] = 1
                if (!index(own, " " $3 " ") && !($3 in of_the_run)) foreign[$2] = 1
            }
            END { for (object in written) if (!(object in foreign)) print object }')
    [ -z "$_made" ] || { [ -d "$_shm_notes" ] || mkdir "$_shm_notes"; } 2>/dev/null
    for _object in $_made; do true >"$_shm_notes/$_object"; done 2>/dev/null
}

# Removes the noted objects. One that is in use, as by a test's other side, waits for a later call.
_remove_shm() {
    set -- "$_shm_notes"/[fs]*
    [ -e "$1" ] || return 0
    { printf '%s\n' "$@"; _shm_users; _list_shm; } | awk '
        /^\// { sub(/.*\//, ""); noted[$0] = 1; next }
        $1 == "uses" { used[$2] = 1; next }
        /^s/ && $3 > 0 { used[$1] = 1 }
        { file[$1] = substr($0, length($1) + 2) }
        END { for (object in noted) if (!(object in used)) print object, file[object] }' |
        while read -r _object _file; do
            case $_object in
            s*) [ -z "$_file" ] || ipcrm -m "${_object#s}" ;;
            *) [ -f "/dev/shm/$_file" ] && [ -O "/dev/shm/$_file" ] && rm -f "/dev/shm/$_file" ;;
            esac
            rm -f "$_shm_notes/$_object"
        done 2>/dev/null
}
