# shellcheck shell=sh
# Usage: sh keys.sh PUBLIC_KEY HOST... <PRIVATE_KEY
#
# Lets this host and the named ones reach each other. It replaces what an earlier run added to
# ~/.ssh, and keeps all else.
set -eu
umask 077
public=$1
shift
own=$HOME/.ssh/fabci
begin='# fabci: the hosts of a run' end='# fabci: end'
mkdir -p "$own"
exec 9>"$own/lock"
if command -v flock >/dev/null; then flock 9; fi # hosts may share a home directory
cat >"$own/key"
: >"$own/known_hosts"

# Usage: rewrite FILE COMMAND...
# Filters FILE through COMMAND. A symbolic link stays a link, and the file is replaced atomically.
rewrite() {
    file=$(readlink -f "$1")
    shift
    [ -e "$file" ] || : >"$file"
    cp -p "$file" "$file.fabci"
    chmod u+w,go-w "$file.fabci"
    "$@" <"$file" >"$file.fabci"
    mv "$file.fabci" "$file"
}

with_key() {
    awk -v comment="${public##* }" '$NF != comment'
    printf '%s\n' "$public"
}

# The block goes first, because ssh uses the first value of each option. "Host *" ends it.
with_hosts() {
    checking=accept-new # OpenSSH 7.6 and later
    ssh -F /dev/null -G -o StrictHostKeyChecking=$checking host >/dev/null 2>&1 || checking=no
    printf '%s\n' "$begin" "Host $*" "    IdentityFile \"$own/key\"" \
        "    UserKnownHostsFile \"$own/known_hosts\"" "    StrictHostKeyChecking $checking" \
        'Host *' "$end"
    awk -v begin="$begin" -v end="$end" '
        $0 == begin { printf "%s", held; held = ""; inside = 1 }
        inside { held = held $0 "\n"; if ($0 == end) { inside = 0; held = "" }; next }
        { print }
        END { printf "%s", held }'
}

rewrite "$HOME/.ssh/authorized_keys" with_key
rewrite "$HOME/.ssh/config" with_hosts "$@"
